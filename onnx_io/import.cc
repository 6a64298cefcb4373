#include "onnx_io/import.h"

#include <algorithm>
#include <memory>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "base/dim.h"
#include "base/dtype.h"
#include "base/limits.h"
#include "onnx_io/graph_reader.h"
#include "onnx_io/proto_walk.h"

namespace onnxgrad {
namespace {

// What the names of dims mean in one model.
struct DimMeanings {
  Dim operator()(const std::string& name) const {
    if (const auto found = given.find(name); found != given.end()) return found->second;
    if (SymbolNamed(name).is_unknown()) return {};
    // The dynamo exporter names a dim such as "past + sequence" truthfully. Others write labels
    // such as "past + 1" that hold for one use only, so a lone symbol with an offset stays a label.
    std::set<std::string> symbols;
    const Dim parsed = ParseDim(name, [&](const std::string& symbol) {
      symbols.insert(symbol);
      const auto found = given.find(symbol);
      return found != given.end()     ? found->second
             : names.contains(symbol) ? Dim::Symbol(symbol)
                                      : Dim();
    });
    const bool trusted = from_dynamo ? !symbols.empty() : symbols.size() > 1;
    return trusted && !parsed.is_unknown() && !Differ(MaxDim(parsed, 0), parsed)
               ? parsed
               : Dim::Symbol(name);
  }

  std::map<std::string, Dim> given;
  std::set<std::string> names;
  bool from_dynamo = false;
};

// Lets the dims' names of a declared input stand for those of the value that is bound to it.
absl::Status Bind(const onnx::ValueInfoProto& info, Value value, DimMeanings& dims) {
  const Type declared = TypeFromProto(info.type());
  if (declared.dtype != value.dtype() || ShapesDiffer(declared.shape, value.type().shape)) {
    return Refusal("its input ", Quote(info.name()), " is ", declared, ", but gets ",
                   Describe(value));
  }
  const auto& shape = info.type().tensor_type().shape();
  for (int axis = 0; axis < shape.dim_size() && value.has_rank(); ++axis) {
    const std::string& name = shape.dim(axis).dim_param();
    if (SymbolNamed(name).is_unknown()) continue;
    const auto [entry, added] = dims.given.emplace(name, value.dim(axis));
    if (Differ(entry->second, value.dim(axis))) {
      return Refusal("its dim ", Quote(name), " is ", entry->second, ", but its input ",
                     Quote(info.name()), " gets ", Describe(value));
    }
  }
  return absl::OkStatus();
}

// Tools name a dim that the user did not, as in "MatMullogits_dim_0" or "unk__12".
bool IsMadeUp(std::string_view name) {
  const std::string_view stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
  return stem.size() < name.size() && (stem.ends_with("_dim_") || stem == "unk__");
}

// The type under which an input or output is declared again: with the user's names for its dims.
Type Labelled(const Type& inferred, const onnx::ValueInfoProto& info, const DimMeanings& dims) {
  const Type declared = TypeFromProto(info.type(), [&dims](const std::string& name) {
    const auto bound = dims.given.find(name);
    return bound == dims.given.end() ? SymbolNamed(name) : bound->second;
  });
  Type type = BothTypes(inferred, declared);
  if (!type.shape || !declared.shape || declared.shape->size() != type.shape->size()) return type;
  for (size_t axis = 0; axis < type.shape->size(); ++axis) {
    const Dim& label = (*declared.shape)[axis];
    Dim& dim = (*type.shape)[axis];
    const bool is_better = !IsResolved(dim) || !IsMadeUp(label.ToString());
    if (!dim.constant() && !label.constant() && IsResolved(label) && is_better) dim = label;
  }
  return type;
}

absl::Status CheckInput(const std::string& name, const Type& type) {
  if (name.empty()) return Refusal("an input of the model has no name. Give it one.");
  if (!IsTyped(type))
    return Refusal("the input ", Quote(name), " has no element type. Declare it.");
  if (type.shape && std::ssize(*type.shape) > kMaxRank) {
    return OverLimit("the input ", Quote(name), " has more than ", kMaxRank, " axes");
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<std::string> ImportedModel::names() const {
  std::vector<std::string> sorted;
  for (const auto& [name, value] : values) sorted.push_back(name);
  std::ranges::sort(sorted);
  return sorted;
}

Value ImportedModel::AddParameter(Arena& arena, const std::string& name, const TensorPtr& tensor) {
  constexpr uint64_t kLargest = uint64_t{16} << 30U;
  if (ByteSize(tensor->dtype, tensor->dims).value_or(kLargest + 1) > kLargest) {
    return arena.Fail(Text("the sizes ", tensor->dims, " of ", Quote(name),
                           " are negative, or take more than ", ByteCount(kLargest), "."));
  }
  if (name.empty() || values.contains(name))
    return arena.Fail(Text("the name ", Quote(name), " is empty or taken. Choose another."));
  initializers.push_back({.value = arena.NewWeight(tensor, name), .is_fresh = true});
  return values[name] = initializers.back().value;
}

Values ImportedModel::roots() const {
  Values all = ValuesOf(outputs);
  for (const std::string& name : names()) all.push_back(values.at(name));
  return all;
}

void ImportedModel::SetRoots(const Values& roots) {
  auto next = roots.begin();
  for (Port& output : outputs) output.value = *next++;
  for (const std::string& name : names()) values.at(name) = *next++;
}

absl::StatusOr<ImportedModel> ImportModel(Arena& arena, const ModelFile::Ptr& file,
                                          const ImportOptions& options) {
  const onnx::GraphProto& graph = file->proto().graph();
  const auto source = std::make_shared<GraphReader::Source>(file, options);
  if (file->proto().opset_import().empty()) {
    return BadFile(file->label(),
                   " names no opset. It may be truncated: download or export it again.");
  }
  ASSIGN_OR_RETURN(const Opsets opsets, ReadOpsets(file->proto().opset_import()));
  RETURN_IF_ERROR(source->functions.CheckSize(graph.node()));

  ImportedModel model;
  model.opset = opsets.contains("") ? opsets.at("") : 0;
  DimMeanings dims;
  for (const auto& entry : graph.metadata_props()) {
    model.metadata[entry.key()] = entry.value();
    dims.from_dynamo |= entry.key().starts_with("pkg.torch.export");
  }
  const std::vector<const onnx::ValueInfoProto*> inputs = TrueInputs(graph);
  for (const auto* input : inputs) {
    TypeFromProto(input->type(), [&](const std::string& name) {
      model.dim_names.insert(name);
      return Dim();
    });
  }
  dims.names = model.dim_names;
  const size_t bound = options.bound_inputs.size();
  if (inputs.size() < bound) {
    return Refusal("it has ", Count(inputs.size(), "input"), ", but gets ", Count(bound, "tensor"));
  }
  for (size_t i = 0; i < bound; ++i)
    RETURN_IF_ERROR(Bind(*inputs[i], options.bound_inputs[i], dims));
  dims.given.insert(options.dims.begin(), options.dims.end());
  source->read_dim = dims;

  NameScope scope{.graph = &graph};
  for (size_t i = 0; i < inputs.size(); ++i) {
    const std::string& name = inputs[i]->name();
    const Type type = TypeFromProto(inputs[i]->type(), dims);
    const absl::Status fault = CheckInput(name, type);
    arena.faults().Add(fault);
    const Value value = !fault.ok() ? arena.Poison()
                        : i < bound ? options.bound_inputs[i]
                                    : arena.NewInput(type, name);
    if (!scope.values.emplace(name, value).second) {
      arena.Fail(Text("the model has two inputs named ", Quote(name), ". Rename one."));
    }
    if (i >= bound)
      model.inputs.push_back({name, value, Labelled(value.type(), *inputs[i], dims), Role::kInput});
  }
  if (options.replace_inputs && arena.faults().empty()) {
    ASSIGN_OR_RETURN(const auto replacements, options.replace_inputs(model.inputs));
    for (const auto& [name, value] : replacements) scope.values.at(name) = value;
  }
  const Values outputs = GraphReader(arena, source, opsets).ReadGraph(scope);
  RETURN_IF_ERROR(arena.faults().status());

  for (int i = 0; i < graph.output_size(); ++i) {
    const onnx::ValueInfoProto& info = graph.output(i);
    model.outputs.push_back(
        {info.name(), outputs[i], Labelled(outputs[i].type(), info, dims), Role::kOutput});
  }
  model.initializers = source->initializers;
  model.constants = source->constants;
  model.values = std::move(scope.values);
  return model;
}

Values InlineFunction(Arena& arena, const ModelFile::Ptr& file, const onnx::FunctionProto& function,
                      const Values& inputs, const Attributes& attributes,
                      const std::vector<bool>& wanted) {
  const auto source = std::make_shared<GraphReader::Source>(file, ImportOptions());
  const absl::StatusOr<Opsets> opsets = ReadOpsets(file->proto().opset_import());
  const absl::Status status =
      opsets.ok() ? source->functions.CheckSize(function.node()) : opsets.status();
  if (!status.ok()) return Values(wanted.size(), arena.Fail(std::string(status.message())));
  return GraphReader(arena, source, *opsets).ReadFunction(function, inputs, attributes, wanted, "");
}

}  // namespace onnxgrad
