#include "base/dtype.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "base/dim.h"
#include "base/text.h"

namespace onnxgrad {
namespace {

struct Facts {
  std::string_view name = "undefined";
  int bits = 0;
  int ir_version = 3;
  double lowest = 0;  // The range of a quantized type.
  double highest = 0;
};

// Indexed by ONNX's number of the type.
constexpr auto kFacts = std::to_array<Facts>({
    {},
    {"float32", 32},
    {"uint8", 8, 3, 0, 255},
    {"int8", 8, 3, -128, 127},
    {"uint16", 16, 3, 0, 65535},
    {"int16", 16, 3, -32768, 32767},
    {"int32", 32, 3, -2147483648.0, 2147483647.0},
    {"int64", 64},
    {"string", 0},
    {"bool", 8},
    {"float16", 16},
    {"float64", 64},
    {"uint32", 32},
    {"uint64", 64},
    {"complex64", 64},
    {"complex128", 128},
    {"bfloat16", 16, 4},
    {"float8e4m3fn", 8, 9, -448, 448},
    {"float8e4m3fnuz", 8, 9, -240, 240},
    {"float8e5m2", 8, 9, -57344, 57344},
    {"float8e5m2fnuz", 8, 9, -57344, 57344},
    {"uint4", 4, 10, 0, 15},
    {"int4", 4, 10, -8, 7},
    {"float4e2m1", 4, 11, -6, 6},
    {"float8e8m0", 8, 12},
    {"uint2", 2, 13, 0, 3},
    {"int2", 2, 13, -2, 1},
    {"float6e2m3", 6, 14, -7.5, 7.5},
    {"float6e3m2", 6, 14, -28, 28},
});

const Facts& FactsOf(DType dtype) {
  const auto index = static_cast<size_t>(dtype);
  return kFacts[index < kFacts.size() ? index : 0];
}

}  // namespace

bool IsFloat(DType dtype) {
  using enum DType;
  return dtype == kFloat32 || dtype == kFloat16 || dtype == kFloat64 || dtype == kBfloat16;
}

bool IsInteger(DType dtype) {
  using enum DType;
  return (dtype >= kUint8 && dtype <= kInt64) || dtype == kUint32 || dtype == kUint64;
}

std::string ToString(DType dtype) { return std::string(FactsOf(dtype).name); }

std::string ToString(const Type& type) {
  if (!type.other.empty()) return "map or other non-tensor";
  std::string text = Text(type.dtype, type.shape ? ToString(*type.shape) : "[...]");
  if (type.is_sequence) text = Text("sequence of ", text);
  return type.is_optional ? Text("optional ", text) : text;
}

DType DTypeNamed(const std::string& name) {
  const auto found = std::ranges::find(kFacts, name, &Facts::name);
  return static_cast<DType>(found == kFacts.end() ? 0 : found - kFacts.begin());
}

int BitWidth(DType dtype) { return FactsOf(dtype).bits; }

int FirstIrVersion(DType dtype) { return FactsOf(dtype).ir_version; }

std::optional<std::pair<double, double>> QuantizedRange(DType dtype) {
  const Facts& facts = FactsOf(dtype);
  if (facts.highest == 0) return std::nullopt;
  return std::pair(facts.lowest, facts.highest);
}

DType AccumulatorType(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBfloat16 ? DType::kFloat32 : dtype;
}

Type EitherType(const Type& a, const Type& b) {
  Type either = a.is_empty_sequence ? b : a;
  either.is_optional = a.is_optional || b.is_optional;
  if (a.is_empty_sequence || b.is_empty_sequence) return either;
  if (!either.shape || !b.shape || either.shape->size() != b.shape->size()) {
    either.shape.reset();
    return either;
  }
  for (size_t i = 0; i < b.shape->size(); ++i) {
    if (!Same((*either.shape)[i], (*b.shape)[i])) (*either.shape)[i] = Dim();
  }
  return either;
}

Type BothTypes(const Type& a, const Type& b) {
  if (!IsTyped(a)) return b;
  Type both = a;
  if (!both.shape) {
    both.shape = b.shape;
  } else if (b.shape && b.shape->size() == both.shape->size()) {
    for (size_t i = 0; i < b.shape->size(); ++i) {
      Dim& dim = (*both.shape)[i];
      const Dim& other = (*b.shape)[i];
      if (dim.is_unknown() || (!IsResolved(dim) && IsResolved(other))) dim = other;
    }
  }
  return both;
}

}  // namespace onnxgrad
