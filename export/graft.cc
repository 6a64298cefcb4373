#include "export/graft.h"

#include <algorithm>
#include <tuple>

#include "base/dtype.h"
#include "base/matrix.h"
#include "ir/proto.h"
#include "parameters/weight_products.h"

namespace onnxgrad {
namespace {

// A matrix that is put together from the adapters' tensors.
struct Factor {
  int64_t rows = 0;
  int64_t columns = 0;
  std::vector<MatrixBlock> blocks;

  Factor Transposed() const {
    Factor result{columns, rows, blocks};
    for (MatrixBlock& block : result.blocks) {
      std::swap(block.row, block.column);
      block.transposed = !block.transposed;
    }
    return result;
  }

  // Without `dims`, the tensor has those of the matrix.
  TensorPtr AsTensor(Formulas& formulas, DType dtype, Ints dims = {}) const {
    if (dims.empty()) dims = {rows, columns};
    return formulas.Record({"blocks", BlockMatrix(dtype, std::move(dims), blocks), blocks});
  }
};

// All adapters of one kind on one weight, as one: a layer's matrix gains `down @ up`. So packed q,
// k and v cost no more nodes than one matrix does, and the scale costs none.
struct Update {
  Factor down;  // [inputs, rank]; a convolution's inputs are its channels times its window.
  Factor up;    // [rank, outputs]
  bool rows_are_outputs = false;
  std::vector<const Node*> layers;
  bool can_merge = true;

  // The factors for a layer that takes the weight's rows as its outputs, or as its inputs. The
  // layers of a tied weight differ in that.
  Update FactorsForLayer(bool takes_rows_as_outputs) const {
    return takes_rows_as_outputs == rows_are_outputs ? Update{down, up}
                                                     : Update{up.Transposed(), down.Transposed()};
  }
};
using Updates = std::map<std::pair<std::string, LayerKind>, Update>;

absl::StatusOr<Updates> CombineByWeight(const std::vector<TrainedAdapter>& adapters, double scale) {
  Updates updates;
  for (const auto& [info, a, b] : adapters) {
    const LayerKind kind = info.kind == "convolution" ? LayerKind::kConvolution
                           : info.kind == "embedding" ? LayerKind::kEmbedding
                                                      : LayerKind::kLinear;
    const bool is_transposed = kind == LayerKind::kConvolution;
    const int64_t inputs = is_transposed ? ColumnCount(*a) : a->dims[0];
    Update& update = updates[{info.weight, kind}];
    const int64_t rank = update.up.rows;
    if (rank > 0 && (update.down.rows != inputs || update.up.columns != info.output_size))
      return BadFile("the manifest's adapters for ", Quote(info.weight), " differ in size.");
    update.rows_are_outputs = info.rows_are_outputs || is_transposed;
    update.down.rows = inputs;
    update.up.columns = info.output_size;
    update.down.columns = update.up.rows = rank + (is_transposed ? a->dims[0] : ColumnCount(*a));
    update.down.blocks.push_back({a, 0, rank, 1, is_transposed});
    update.up.blocks.push_back({b, rank, info.first_output, scale, is_transposed});
  }
  return updates;
}

// Finds each update's layers, and whether anything else reads its weight.
void FindReaders(const Values& roots, Updates& updates) {
  const auto preserve = [&](Value value, const Update* unless = nullptr) {
    const Value weight = TraceWeight(value).weight;
    if (!weight) return;
    const std::string& name = weight.def()->name;
    for (auto at = updates.lower_bound({name, {}}); at != updates.end() && at->first.first == name;
         ++at)
      at->second.can_merge &= &at->second == unless;
  };
  for (const Value root : roots) preserve(root);
  for (const Node* node : AllNodes(roots)) {
    for (const Graph* graph : Subgraphs(*node)) {
      for (const Value output : graph->outputs) preserve(output);
    }
    const std::optional<WeightProduct> layer = AsWeightLayer(*node);
    const auto found =
        layer ? updates.find({layer->operand.weight.def()->name, layer->kind}) : updates.end();
    Update* update = layer && found != updates.end() ? &found->second : nullptr;
    if (update != nullptr) {
      update->layers.push_back(node);
      update->can_merge &= !layer->operand.quantized;
    }
    if (node->Is("Shape") || node->Is("Size")) continue;
    const bool passes_weight_on = static_cast<bool>(TraceWeight(node->outputs[0]).weight);
    const size_t weight_slot =
        layer && (layer->weight_is_left || layer->kind == LayerKind::kEmbedding) ? 0 : 1;
    for (size_t slot = passes_weight_on ? 1 : 0; slot < node->inputs.size(); ++slot) {
      if (!node->Is("CastLike") || slot == 0)
        preserve(node->inputs[slot], slot == weight_slot ? update : nullptr);
    }
  }
}

// Writes one update as nodes, of operators that mean the same in every opset.
class Graft {
 public:
  Graft(Editor& editor, Formulas& formulas, std::string weight, const Update& update,
        std::vector<StoredTensor>* overrides)
      : editor_(editor),
        formulas_(formulas),
        weight_(std::move(weight)),
        update_(update),
        overrides_(overrides) {}

  absl::Status Beside(const Node& node, const WeightProduct& layer) {
    const std::optional<Editor::Site> site = editor_.SiteOf(node);
    const std::string x = site ? editor_.NameOf(layer.x, *site->graph) : "";
    if (!site || x.empty()) {
      return Obstacle("the adapter of ", Quote(weight_), " belongs within ", Describe(node),
                      ", which is part of a function or a fused operator");
    }
    site_ = *site;
    prefix_ = site_.node->output(0) + "/lora/";
    dtype_ = layer.kind == LayerKind::kEmbedding ? node.outputs[0].dtype() : layer.x.dtype();
    if (layer.is_fused) return AddToWeight(layer);
    std::string term =
        layer.kind == LayerKind::kConvolution ? Convolved(layer) : Multiplied(layer, x);
    if (dtype_ != node.outputs[0].dtype())
      term = Add("Cast", {term}, {{"to", node.outputs[0].dtype()}});
    // The sum takes over the layer's output, so its readers stay as they are.
    onnx::NodeProto& base = editor_.AddNode(site_, "Add", {}, prefix_ + "base");
    base.add_input(base.output(0));
    base.add_input(term);
    base.mutable_output(0)->swap(*site_.node->mutable_output(0));
    base.Swap(site_.node);
    return status_;
  }

 private:
  std::string Multiplied(const WeightProduct& layer, std::string x) {
    Update factors = update_.FactorsForLayer(layer.rows_are_outputs);
    for (MatrixBlock& block : factors.up.blocks) block.scale *= layer.alpha;
    if (layer.x_is_transposed) x = Add("Transpose", {x});
    if (layer.kind == LayerKind::kEmbedding) {
      const std::string rows = Add("Gather", {AddFactor("embedding_A", factors.down, 1), x});
      return Add("MatMul", {rows, AddFactor("embedding_B", factors.up, 0)});
    }
    if (layer.weight_is_left) {
      const std::string narrow = Add("MatMul", {AddFactor("A", factors.down.Transposed(), 0), x});
      return Add("MatMul", {AddFactor("B", factors.up.Transposed(), 1), narrow});
    }
    const std::string narrow = Add("MatMul", {x, AddFactor("A", factors.down, 1)});
    return Add("MatMul", {narrow, AddFactor("B", factors.up, 0)});
  }

  std::string Convolved(const WeightProduct& layer) {
    const std::string x = site_.node->input(0);  // Perhaps padded by now.
    Ints window = layer.operand.weight.def()->tensor->dims;
    Ints point(window.size(), 1);
    point[0] = window[0];
    point[1] = window[0] = update_.up.rows;
    onnx::NodeProto& narrow = editor_.AddNode(
        site_, "Conv", {x, AddFactor("A", update_.down.Transposed(), 0, window)}, prefix_ + "Conv");
    *narrow.mutable_attribute() = site_.node->attribute();
    return Add("Conv", {narrow.output(0), AddFactor("B", update_.up.Transposed(), 1, point)});
  }

  // A fused node does not give out its product, so it gets the whole adapted matrix.
  absl::Status AddToWeight(const WeightProduct& layer) {
    const Update factors = update_.FactorsForLayer(layer.operand.transposed);
    const int slot = layer.weight_is_left ? 0 : 1;
    const std::string left = AddFactor("A", factors.down, 1);
    const std::string term = Add("MatMul", {left, AddFactor("B", factors.up, 0)});
    site_.node->set_input(slot, Add("Add", {site_.node->input(slot), term}));
    return status_;
  }

  std::string Add(const char* op_type, const std::vector<std::string>& inputs,
                  const Attributes& attributes = {}) {
    onnx::NodeProto& node = editor_.AddNode(site_, op_type, inputs, prefix_ + op_type);
    for (const auto& [name, attribute] : attributes)
      *node.add_attribute() = AttributeToProto(name, attribute);
    return node.output(0);
  }

  // The name of an initializer with these elements. Layers that need the same one share it.
  std::string AddFactor(const char* suffix, const Factor& factor, size_t rank_axis,
                        Ints dims = {}) {
    const TensorPtr tensor = factor.AsTensor(formulas_, dtype_, std::move(dims));
    const MatrixBlock& first = factor.blocks.front();
    std::string& name =
        factors_[{Text(suffix, TypeOf(*tensor)), first.tensor, first.transposed, first.scale}];
    if (!name.empty()) return name;
    const std::string wanted = Text(weight_, ".lora_", suffix);
    if (overrides_ == nullptr) return name = editor_.AddWeight(wanted, tensor);
    // The default has the rank one, so an adapter that is not active costs little.
    Ints idle = tensor->dims;
    idle[rank_axis] = 1;
    name = editor_.AddWeight(wanted, MakeTensor(dtype_, idle, Contents(*ElementCount(idle), {0})));
    Type type = TypeOf(*tensor);
    (*type.shape)[rank_axis] = Dim();
    status_.Update(editor_.MakeOverridable(name, type));
    overrides_->push_back({name, tensor});
    return name;
  }

  Editor& editor_;
  Formulas& formulas_;
  std::string weight_;
  const Update& update_;
  std::vector<StoredTensor>* overrides_;  // Null unless the adapter is switchable.
  std::map<std::tuple<std::string, TensorPtr, bool, double>, std::string> factors_;
  absl::Status status_;

  // Of the layer at hand.
  Editor::Site site_ = {};
  std::string prefix_;
  DType dtype_ = DType::kUndefined;
};

}  // namespace

absl::StatusOr<std::vector<StoredTensor>> ApplyAdapters(Editor& editor, Formulas& formulas,
                                                        const Values& roots,
                                                        const std::vector<TrainedAdapter>& adapters,
                                                        double scale, AdapterForm form) {
  ASSIGN_OR_RETURN(Updates updates, CombineByWeight(adapters, scale));
  FindReaders(roots, updates);
  std::vector<StoredTensor> overrides;
  for (const auto& [key, update] : updates) {
    const std::string& name = key.first;
    ASSIGN_OR_RETURN(const TensorPtr weight, editor.Weight(name));
    if (form == AdapterForm::kMerged && update.can_merge && !update.layers.empty()) {
      const Update stored = update.FactorsForLayer(/*takes_rows_as_outputs=*/false);
      if (stored.down.rows != weight->dims[0] || stored.up.columns != ColumnCount(*weight))
        return BadFile("the manifest's adapter does not fit ", Quote(name), ".");
      const TensorPtr left = stored.down.AsTensor(formulas, DType::kFloat64);
      const TensorPtr right = stored.up.AsTensor(formulas, DType::kFloat64);
      const Formula merged{
          "plus_product", PlusProduct(weight, left, right), {{weight}, {left}, {right}}};
      RETURN_IF_ERROR(editor.SetWeight(name, formulas.Record(merged)));
      continue;
    }
    Graft graft(editor, formulas, name, update,
                form == AdapterForm::kSwitchable ? &overrides : nullptr);
    for (const Node* node : update.layers) {
      if (const std::optional<WeightProduct> layer = AsWeightLayer(*node))
        RETURN_IF_ERROR(graft.Beside(*node, *layer));
    }
  }
  return overrides;
}

}  // namespace onnxgrad
