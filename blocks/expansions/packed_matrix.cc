#include "blocks/expansions/packed_matrix.h"

#include "base/dim.h"
#include "base/dtype.h"
#include "base/text.h"
#include "blocks/expansions/node_check.h"
#include "blocks/indexing.h"
#include "ir/graph.h"

namespace onnxgrad {
namespace {

// The fields of `bits` bits in each row of bytes, lowest first, as [rows, fields] float32.
Value Unpack(Value bytes, const Operand& rows, int64_t row_bytes, int64_t bits) {
  // Unlike a Cast, this is no constant to onnxruntime, which would keep the floats from loading on.
  Value rest = Op("DequantizeLinear", {bytes, bytes.builder().Scalar(1, DType::kFloat32)});
  if (bits == 8) return Reshape(rest, {rows, row_bytes});
  rest = Reshape(rest, {rows, 1, row_bytes});
  const double base = 1 << bits;
  Values fields;
  for (int64_t left = 8 / bits; left > 1; --left) {
    const Value higher = Op("Floor", {rest * (1 / base)});
    fields.push_back(rest - higher * base);
    rest = higher;
  }
  fields.push_back(rest);
  return Reshape(Transpose(Concat(fields, 1), {0, 2, 1}), {rows, row_bytes * 8 / bits});
}

Value FirstColumns(Value matrix, int64_t count) {
  return matrix.dim(1).Is(count) ? matrix : Slice(matrix, 1, 0, count);
}

// Gather takes no 4-bit type, but it takes the bytes of such a weight. Empty if its rows do not
// start at bytes.
Value AsBytes(Value table) {
  if (table.dtype() == DType::kUint8) return table;
  const TensorPtr& stored = table.def()->tensor;
  if (stored == nullptr || stored->dims.back() % 2 != 0) return {};
  Tensor bytes = *stored;
  bytes.dtype = DType::kUint8;
  bytes.dims.back() /= 2;
  return table.arena()->NewWeight(std::make_shared<const Tensor>(std::move(bytes)),
                                  table.def()->name + "_bytes");
}

}  // namespace

Value UnpackedMatrix(const NodeView& n) {
  const int64_t rows = n.Int("N");
  const int64_t columns = n.Int("K");
  const int64_t bits = n.Int("bits", 4);
  const int64_t block_size = n.Int("block_size");
  NodeCheck check(n);
  check
      .Inputs(3, {{"A", {}},
                  {"B", {1, 2, 3}},
                  {"scales", {1, 2}},
                  {"zero_points", {1, 2}},
                  {"g_idx", {1}},
                  {"bias", {1}}})
      .OnlyAttributes({"K", "N", "bits", "block_size", "accuracy_level", "weight_prepacked"})
      .Unset({"weight_prepacked"})
      .Positive("K")
      .Positive("N")
      .Positive("block_size")
      .That(bits == 2 || bits == 4 || bits == 8, "its attribute 'bits' must be 2, 4 or 8")
      .That(block_size % 8 == 0, "its block_size must be a multiple of 8");
  if (check.failed()) return check.Refusal()[0];

  const int64_t blocks = (columns + block_size - 1) / block_size;
  const int64_t row_bytes = blocks * block_size * bits / 8;
  const Value zero_points = n.x(3);
  const bool packs_zeros = zero_points && !IsFloat(zero_points.dtype());
  const int64_t zeros_per_row = packs_zeros ? (blocks * bits + 7) / 8 : blocks;
  for (const auto& [input, per_row] : {std::pair(n.x(1), row_bytes), std::pair(n.x(2), blocks),
                                       std::pair(zero_points, zeros_per_row)}) {
    check.That(!input || !Differ(Product(input.shape()), rows * per_row),
               Text("its attributes need ", rows * per_row, " elements in an input that is ",
                    input ? ToString(input.type()) : ""));
  }
  check.That(n.x(1).dtype() == DType::kUint8, "its input B must be uint8");
  if (check.failed()) return check.Refusal()[0];

  const auto by_block = [&](Value x) {
    return Reshape(Cast(x, DType::kFloat32), {rows, blocks, 1});
  };
  Value scales = by_block(n.x(2));
  Value zeros = n.builder().Scalar(1 << (bits - 1), DType::kFloat32);
  if (zero_points) {
    zeros =
        by_block(packs_zeros ? FirstColumns(Unpack(zero_points, rows, zeros_per_row, bits), blocks)
                             : zero_points);
  }
  Value levels = Unpack(n.x(1), rows, row_bytes, bits);
  if (n.x(4)) {
    // Each column names its block, so it is as if it were one of its own.
    const Value block_of_column = Slice(n.x(4), 0, 0, columns);
    levels = Reshape(FirstColumns(levels, columns), {rows, columns, 1});
    scales = Gather(scales, block_of_column, 1);
    if (zero_points) zeros = Gather(zeros, block_of_column, 1);
  } else {
    levels = Reshape(levels, {rows, blocks, block_size});
  }
  const Value matrix =
      Reshape((levels - zeros) * scales, {rows, n.x(4) ? columns : blocks * block_size});
  return Cast(FirstColumns(matrix, columns), n.x().dtype());
}

Value UnpackedRows(const NodeView& n) {
  const int64_t bits = n.Int("bits", 4);
  const int64_t block_size = n.Int("block_size", 128);
  const Ints ranks = {2, 3, 4};
  NodeCheck check(n);
  check.Inputs(3, {{"data", ranks}, {"indices", {}}, {"scales", ranks}, {"zero_points", ranks}})
      .OnlyAttributes({"bits", "block_size", "gather_axis", "quantize_axis"})
      .Positive("block_size", 128)
      .That(bits == 2 || bits == 4 || bits == 8, "its attribute 'bits' must be 2, 4 or 8");
  if (check.failed()) return check.Refusal()[0];
  const Value table = n.x(0);
  const bool is_packed = table.dtype() == DType::kUint8;
  const auto range = QuantizedRange(table.dtype());
  const int64_t gather_axis = table.axis(n.Int("gather_axis"));
  const int64_t block_axis = table.axis(n.Int("quantize_axis", 1));
  const std::optional<Ints> dims = StaticDims(table.type().shape);
  const bool is_by_rows = dims && gather_axis == 0 && block_axis == table.rank() - 1;
  check
      .That(is_packed || (range && BitWidth(table.dtype()) == 4 && bits == 4),
            "its data must be uint8, int4 or uint4")
      .That(is_by_rows || !is_packed,
            "uint8 data must have a fixed shape, be gathered along its first axis and have blocks "
            "along its last");
  if (check.failed()) return check.Refusal()[0];
  const Value bytes = is_by_rows ? AsBytes(table) : Value();
  if (!bytes) {
    return Gather(Op("DequantizeLinear", {table, n.x(2), n.x(3)},
                     {{"axis", block_axis}, {"block_size", block_size}}),
                  n.x(1), gather_axis);
  }

  const int64_t row_bytes = is_packed ? dims->back() : dims->back() / 2;
  const int64_t columns = row_bytes * 8 / bits;
  const int64_t blocks = (columns + block_size - 1) / block_size;
  const int64_t zero_bytes = (blocks * bits + 7) / 8;
  const auto with_last = [&table](int64_t size) {
    Shape shape = table.shape();
    shape.back() = size;
    return shape;
  };
  check.HasShape(n.x(2), with_last(blocks))
      .HasShape(n.x(3), with_last(is_packed ? zero_bytes : blocks));
  if (check.failed()) return check.Refusal()[0];

  const auto taken = [&n](Value all) { return Rows(Gather(all, n.x(1))); };
  const Value chosen = taken(bytes);
  const Value rows = SizeOf(chosen, 0);
  Value levels = Unpack(chosen, rows, row_bytes, bits);
  if (range && range->first < 0) levels = Where(levels > range->second, levels - 16, levels);
  const Value block_of_column = Iota(n.builder().List({columns})) / block_size;
  if (const Value zeros = n.x(3)) {
    const Value by_block =
        is_packed ? Unpack(taken(zeros), rows, zero_bytes, bits)
                  : taken(Op("DequantizeLinear", {zeros, n.builder().Scalar(1, DType::kFloat32)}));
    levels = levels - Gather(by_block, block_of_column, 1);
  } else if (is_packed) {
    levels = levels - (1 << (bits - 1));
  }
  const Value scales = Gather(Cast(taken(n.x(2)), DType::kFloat32), block_of_column, 1);
  return Reshape(Cast(levels * scales, n.x(2).dtype()),
                 {ShapeOf(n.x(1)), ShapeOf(table, 1, table.rank() - 1), columns});
}

}  // namespace onnxgrad
