#include "parameters/repairs/file_index.h"

#include "base/dtype.h"
#include "base/text.h"
#include "onnx_io/proto_walk.h"

namespace onnxgrad {
namespace {

template <typename Item>
const std::vector<Item>& ListAt(const absl::flat_hash_map<std::string, std::vector<Item>>& lists,
                                const std::string& name) {
  static const auto& kNone = *new std::vector<Item>;
  const auto found = lists.find(name);
  return found == lists.end() ? kNone : found->second;
}

}  // namespace

FileIndex::FileIndex(ModelFile& file, onnx::GraphProto* graph) : file_(file) {
  const auto add = [this](onnx::GraphProto& one, const onnx::GraphProto* /*outer*/) {
    for (const onnx::ValueInfoProto& input : one.input()) taken_names_.insert(input.name());
    for (const onnx::ValueInfoProto& output : one.output()) graph_outputs_.insert(output.name());
    for (const onnx::ValueInfoProto& info : one.value_info()) declared_[info.name()] = &info;
    for (onnx::TensorProto& tensor : *one.mutable_initializer()) {
      if (!initializers_.contains(tensor.name())) initializer_names_.push_back(tensor.name());
      initializers_[tensor.name()].push_back({&one, &tensor});
      taken_names_.insert(tensor.name());
    }
    for (onnx::NodeProto& node : *one.mutable_node()) {
      if (node.output_size() == 0) continue;
      nodes_.push_back(&node);
      for (int slot = 0; slot < node.input_size(); ++slot)
        readers_[node.input(slot)].push_back({&node, slot});
      for (const std::string& output : node.output()) producers_[output].push_back(&node);
      taken_names_.insert(node.output().begin(), node.output().end());
    }
  };
  ForEachGraph(graph == nullptr ? *file.mutable_proto().mutable_graph() : *graph, add);
}

const std::vector<FileIndex::Stored>& FileIndex::Initializers(const std::string& name) const {
  return ListAt(initializers_, name);
}

const std::vector<onnx::NodeProto*>& FileIndex::Producers(const std::string& name) const {
  return ListAt(producers_, name);
}

const std::vector<FileIndex::Read>& FileIndex::Readers(const std::string& name) const {
  return ListAt(readers_, name);
}

TensorPtr FileIndex::TensorOf(const std::string& name) const {
  const std::vector<Stored>& stored = Initializers(name);
  return stored.empty() ? nullptr : file_.Locate(*stored[0].proto, name).value_or(nullptr);
}

TensorPtr FileIndex::FloatTensorOf(const std::string& name) const {
  TensorPtr tensor = TensorOf(name);
  return tensor != nullptr && IsFloat(tensor->dtype) ? tensor : nullptr;
}

std::string FileIndex::Note(const std::string& name, const std::string& key) const {
  std::string note;
  const auto read = [&](const auto& described) {
    for (const auto& entry : described.metadata_props()) {
      if (entry.key() == key) note = entry.value();
    }
  };
  for (const Stored& stored : Initializers(name)) read(*stored.proto);
  if (declared_.contains(name)) read(*declared_.at(name));
  return note;
}

std::string FileIndex::ReserveName(const std::string& wanted) {
  const std::string stem = wanted.substr(0, wanted.find_last_not_of("0123456789") + 1);
  std::string name = wanted;
  // From the count of names on, since the small numbers are taken.
  for (size_t number = taken_names_.size(); !taken_names_.insert(name).second; ++number)
    name = stem.ends_with('_') ? Text(stem, number) : Text(wanted, "_", number);
  return name;
}

}  // namespace onnxgrad
