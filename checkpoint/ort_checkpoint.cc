#include <cstring>
#include <map>
#include <memory>
#include <utility>

#include "base/dtype.h"
#include "base/limits.h"
#include "base/status.h"
#include "checkpoint/checkpoint.h"
#include "ort_checkpoint_generated.h"

namespace onnxgrad {
namespace {

using flatbuffers::uoffset_t;
template <typename Table>
using Tables = flatbuffers::Vector<flatbuffers::Offset<Table>>;
using WireTensors = Tables<wire::Tensor>;

constexpr int32_t kVersion = 2;
constexpr uint64_t kAlignment = 8;  // Of the widest element type.
constexpr uint64_t kSmallestExternal = 64;
constexpr uint64_t kLargestFile = FLATBUFFERS_MAX_BUFFER_SIZE - 1;

std::string MomentName(size_t index) { return Text("momentum", index); }

std::string Encode(uint64_t number) {
  const auto encoded = static_cast<uoffset_t>(number);
  return {reinterpret_cast<const char*>(&encoded), sizeof(encoded)};
}

// FlatBufferBuilder holds all that it is given in memory, so it gets the tables only, with one
// empty vector in place of every tensor's data. The real vectors follow the tables, and since
// offsets point forward, each table is then redirected to its own.
class Writer {
 public:
  Writer(const Checkpoint& checkpoint, bool has_data_file) : checkpoint_(checkpoint) {
    if (has_data_file) files_.data.emplace();
  }

  OrtCheckpointFiles Write() && {
    no_data_ = builder_.CreateVector(std::vector<uint8_t>());
    const auto trainable = AddTensors(/*trainable=*/true);
    const auto frozen = AddTensors(/*trainable=*/false);
    const auto parameters = wire::CreateParameters(builder_, trainable, frozen, checkpoint_.nominal,
                                                   files_.data.has_value());
    const auto groups = AddOptimizerGroups();
    const auto properties = AddProperties();
    wire::FinishCheckpointBuffer(
        builder_, wire::CreateCheckpoint(builder_, kVersion, parameters, groups, properties));
    AppendInlineData();
    return std::move(files_);
  }

 private:
  flatbuffers::Offset<WireTensors> AddTensors(bool trainable) {
    std::vector<flatbuffers::Offset<wire::Tensor>> tables;
    for (const StoredTensor& stored : checkpoint_.tensors) {
      if (stored.trainable == trainable) tables.push_back(AddTensor(stored.name, *stored.tensor));
    }
    return builder_.CreateVector(tables);
  }

  flatbuffers::Offset<Tables<wire::OptimizerGroup>> AddOptimizerGroups() {
    if (!checkpoint_.optimizer) return {};
    std::vector<flatbuffers::Offset<wire::Moments>> moments;
    for (const StoredTensor& stored : checkpoint_.tensors) {
      std::vector<flatbuffers::Offset<wire::Tensor>> tables;
      for (const TensorPtr& state : stored.optimizer_state) {
        tables.push_back(AddTensor(MomentName(tables.size()), *state));
      }
      if (tables.empty()) continue;
      const auto name = builder_.CreateString(stored.name);
      moments.push_back(wire::CreateMoments(builder_, name, builder_.CreateVector(tables)));
    }
    const auto group =
        wire::CreateOptimizerGroupDirect(builder_, "group0", checkpoint_.optimizer->step,
                                         checkpoint_.optimizer->learning_rate, &moments);
    return builder_.CreateVector(&group, 1);
  }

  flatbuffers::Offset<wire::Properties> AddProperties() {
    // As a property, the origin outlasts a save by ONNX Runtime's own training API.
    Properties properties = checkpoint_.properties;
    if (!checkpoint_.origin.empty()) properties[kOriginKey] = checkpoint_.origin;
    if (properties.empty()) return {};
    std::vector<flatbuffers::Offset<wire::IntProperty>> ints;
    std::vector<flatbuffers::Offset<wire::FloatProperty>> floats;
    std::vector<flatbuffers::Offset<wire::StringProperty>> strings;
    for (const auto& [key, value] : properties) {
      const auto name = builder_.CreateString(key);
      if (const auto* integer = std::get_if<int64_t>(&value)) {
        ints.push_back(wire::CreateIntProperty(builder_, name, *integer));
      } else if (const auto* real = std::get_if<float>(&value)) {
        floats.push_back(wire::CreateFloatProperty(builder_, name, *real));
      } else {
        const auto text = builder_.CreateString(std::get<std::string>(value));
        strings.push_back(wire::CreateStringProperty(builder_, name, text));
      }
    }
    return wire::CreatePropertiesDirect(builder_, &ints, &floats, &strings);
  }

  flatbuffers::Offset<wire::Tensor> AddTensor(const std::string& name, const Tensor& tensor) {
    const auto name_string = builder_.CreateString(name);
    const auto dims = builder_.CreateVector(checkpoint_.nominal ? Ints() : tensor.dims);
    // The mark is the first tensor's description, which no other writer keeps.
    const auto description = mark_.empty() ? 0 : builder_.CreateString(std::exchange(mark_, ""));
    wire::TensorBuilder table(builder_);
    table.add_description(description);
    table.add_name(name_string);
    table.add_dims(dims);
    table.add_element_type(static_cast<int32_t>(tensor.dtype));
    if (files_.data && tensor.data.size() >= kSmallestExternal) {
      files_.data->Align(kAlignment);
      table.add_data_file_offset(static_cast<int64_t>(files_.data->size()));
      files_.data->Append(tensor.data);
    } else {
      table.add_data(no_data_);
      // The builder grows towards the front, so the field just added is at its very start.
      if (!checkpoint_.nominal) inline_data_.push_back({builder_.GetSize(), tensor.data});
    }
    return table.Finish();
  }

  void AppendInlineData() {
    std::string tables(reinterpret_cast<const char*>(builder_.GetBufferPointer()),
                       builder_.GetSize());
    Pieces vectors;
    for (const auto& [field_from_end, data] : inline_data_) {
      const uint64_t end = tables.size() + vectors.size();
      const uint64_t padding = flatbuffers::PaddingBytes(end + sizeof(uoffset_t), kAlignment);
      const uint64_t field = tables.size() - field_from_end;
      tables.replace(field, sizeof(uoffset_t), Encode(end + padding - field));
      vectors.Append(std::string(padding, '\0') + Encode(data.size()));
      vectors.Append(data);
    }
    files_.main.Append(std::move(tables));
    files_.main.Append(vectors);
  }

  struct InlineData {
    uint64_t field_from_end;  // Where the table points to it, counted from the end of the tables.
    Bytes data;
  };

  const Checkpoint& checkpoint_;
  std::string mark_ = checkpoint_.untrained_mark;  // Until it is written.
  flatbuffers::FlatBufferBuilder builder_;
  flatbuffers::Offset<flatbuffers::Vector<uint8_t>> no_data_;
  std::vector<InlineData> inline_data_;
  OrtCheckpointFiles files_;
};

// Makes the bytes addressable. A file is mapped, so that the pages of its weights are never read.
absl::StatusOr<std::shared_ptr<const uint8_t>> Addressable(const Bytes& bytes) {
  if (!bytes.path().empty() && bytes.offset() == 0) {
    ASSIGN_OR_RETURN(const File file, bytes.Open());
    if (std::shared_ptr<const uint8_t> mapped = file.Map(bytes.size())) return mapped;
  }
  ASSIGN_OR_RETURN(std::string content, bytes.Read());
  const auto copy = std::make_shared<const std::string>(std::move(content));
  return std::shared_ptr<const uint8_t>(copy, reinterpret_cast<const uint8_t*>(copy->data()));
}

absl::Status Damaged(const auto&... parts) {
  return BadFile("the checkpoint is damaged: ", parts..., ". Copy or save it again.");
}

// Reads the tensors of a verified buffer at `start`, which holds the bytes of `main`.
class Reader {
 public:
  Reader(const uint8_t* start, Bytes main, Bytes data)
      : start_(start), main_(std::move(main)), data_(std::move(data)) {}

  absl::StatusOr<Checkpoint> Read(const wire::Checkpoint& root) {
    const wire::Parameters& parameters = *root.parameters();
    Checkpoint checkpoint{.nominal = parameters.nominal()};
    for (const bool trainable : {true, false}) {
      const WireTensors* tables = trainable ? parameters.trainable() : parameters.frozen();
      if (tables == nullptr) return Damaged("a list of parameters is missing");
      for (const wire::Tensor* table : *tables) {
        ASSIGN_OR_RETURN(std::string name, ReadText(table->name()));
        ASSIGN_OR_RETURN(TensorPtr tensor, ReadTensor(*table, name, checkpoint.nominal));
        if (checkpoint.tensors.empty() && table->description() != nullptr)
          checkpoint.untrained_mark = table->description()->str();
        checkpoint.tensors.push_back({std::move(name), std::move(tensor), trainable});
      }
    }
    if (const auto* groups = root.optimizer_groups(); groups != nullptr && groups->size() > 0) {
      if (groups->size() > 1) return Damaged("it holds the state of several optimizers");
      RETURN_IF_ERROR(ReadOptimizer(*groups->Get(0), checkpoint));
    }
    if (const wire::Properties* properties = root.properties()) {
      RETURN_IF_ERROR(ReadProperties(properties->ints(), checkpoint.properties));
      RETURN_IF_ERROR(ReadProperties(properties->floats(), checkpoint.properties));
      RETURN_IF_ERROR(ReadProperties(properties->strings(), checkpoint.properties));
    }
    if (const auto origin = checkpoint.properties.extract(kOriginKey)) {
      if (const auto* text = std::get_if<std::string>(&origin.mapped())) checkpoint.origin = *text;
    }
    if (const auto fault = CheckTensors(checkpoint, OrtCheckpointHolds)) return Damaged(*fault);
    return checkpoint;
  }

 private:
  absl::Status ReadOptimizer(const wire::OptimizerGroup& group, Checkpoint& checkpoint) {
    checkpoint.optimizer = {group.step(), group.learning_rate()};
    if (group.moments() == nullptr) return absl::OkStatus();
    std::map<std::string, std::vector<TensorPtr>*> states;
    for (StoredTensor& stored : checkpoint.tensors) states[stored.name] = &stored.optimizer_state;
    for (const wire::Moments* moments : *group.moments()) {
      ASSIGN_OR_RETURN(const std::string parameter, ReadText(moments->parameter()));
      if (!states.contains(parameter) || moments->tensors() == nullptr) {
        return Damaged("the optimizer state of ", Quote(parameter), " belongs to no parameter");
      }
      std::map<std::string, TensorPtr> by_name;
      for (const wire::Tensor* table : *moments->tensors()) {
        ASSIGN_OR_RETURN(const std::string name, ReadText(table->name()));
        ASSIGN_OR_RETURN(by_name[name], ReadTensor(*table, parameter, /*nominal=*/false));
      }
      std::vector<TensorPtr>& state = *states[parameter];
      for (const auto& [name, tensor] : by_name) {
        if (name != MomentName(state.size())) {
          return Damaged(Quote(parameter), " has the unexpected optimizer state ", Quote(name));
        }
        state.push_back(tensor);
      }
    }
    return absl::OkStatus();
  }

  template <typename Table>
  absl::Status ReadProperties(const Tables<Table>* tables, Properties& properties) {
    if (tables == nullptr) return absl::OkStatus();
    for (const Table* table : *tables) {
      ASSIGN_OR_RETURN(const std::string name, ReadText(table->name()));
      if constexpr (std::is_same_v<Table, wire::StringProperty>) {
        ASSIGN_OR_RETURN(properties[name], ReadText(table->value()));
      } else {
        properties[name] = table->value();
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> ReadText(const flatbuffers::String* text) {
    if (text == nullptr) return Damaged("an entry has no name or no value");
    // The verifier lets tables share strings, by which a small file could fill all memory.
    name_bytes_ += text->size();
    if (name_bytes_ > main_.size()) return Damaged("the names of its tensors overlap");
    return text->str();
  }

  absl::StatusOr<TensorPtr> ReadTensor(const wire::Tensor& table, const std::string& name,
                                       bool nominal) const {
    Tensor tensor{.dtype = static_cast<DType>(table.element_type()), .has_data = !nominal};
    if (nominal) return std::make_shared<const Tensor>(std::move(tensor));
    if (table.dims() == nullptr || table.dims()->size() > kMaxRank) {
      return Damaged("tensor ", Quote(name), " has no valid dims");
    }
    // Copied as bytes, since the verifier does not check the alignment of a vector's elements.
    tensor.dims.resize(table.dims()->size());
    if (!tensor.dims.empty()) {
      std::memcpy(tensor.dims.data(), table.dims()->Data(), tensor.dims.size() * sizeof(int64_t));
    }
    if (const auto* data = table.data()) {
      tensor.data = main_.Sub(data->Data() - start_, data->size());
    } else if (table.data_file_offset() >= 0) {
      const uint64_t size = ByteSize(tensor.dtype, tensor.dims).value_or(0);
      tensor.data = data_.Sub(table.data_file_offset(), size);
      if (tensor.data.size() != size) return Damaged("its .data file ends before ", Quote(name));
    }
    return std::make_shared<const Tensor>(std::move(tensor));
  }

  const uint8_t* start_;
  Bytes main_;
  Bytes data_;
  uint64_t name_bytes_ = 0;
};

}  // namespace

bool OrtCheckpointHolds(DType dtype) {
  using enum DType;
  return dtype == kFloat32 || dtype == kFloat64 || dtype == kBool || IsInteger(dtype);
}

absl::StatusOr<OrtCheckpointFiles> WriteOrtCheckpoint(const Checkpoint& checkpoint,
                                                      uint64_t inline_limit) {
  if (const auto fault = CheckTensors(checkpoint, OrtCheckpointHolds)) {
    return Refusal("cannot write ONNX Runtime's checkpoint: ", *fault, ".");
  }
  uint64_t total = 0;
  for (const StoredTensor& stored : checkpoint.tensors) {
    if (const std::vector<std::string> names = StateNames(stored);
        names != UnnamedStateNames(names.size())) {
      return Refusal("ONNX Runtime's checkpoint holds only the state of AdamW or SGD, but ",
                     Quote(stored.name), " has ", QuoteAll(names),
                     ". Save it in the safetensors format.");
    }
    total += stored.tensor->data.size();
    for (const TensorPtr& state : stored.optimizer_state) total += state->data.size();
  }
  OrtCheckpointFiles files =
      Writer(checkpoint, /*has_data_file=*/!checkpoint.nominal && total > inline_limit).Write();
  if (files.main.size() > kLargestFile) {
    return OverLimit("the checkpoint would take ", ByteCount(files.main.size()),
                     ", but ONNX Runtime's format ends at 2 GiB. Use `--target standard`.");
  }
  return files;
}

absl::StatusOr<Checkpoint> ReadOrtCheckpoint(const Bytes& main, const std::optional<Bytes>& data) {
  ASSIGN_OR_RETURN(const std::string identifier,
                   main.Sub(sizeof(uoffset_t), std::strlen(wire::CheckpointIdentifier())).Read());
  if (identifier != wire::CheckpointIdentifier() || main.size() > kLargestFile) {
    return BadFile(
        "the file is not a checkpoint. Give the file 'checkpoint' or ",
        "'checkpoint.safetensors' of the artifacts, or one that the training API saved.");
  }
  ASSIGN_OR_RETURN(const std::shared_ptr<const uint8_t> start, Addressable(main));
  flatbuffers::Verifier verifier(start.get(), main.size());
  if (!wire::VerifyCheckpointBuffer(verifier)) return Damaged("it is truncated or overwritten");
  const wire::Checkpoint& root = *wire::GetCheckpoint(start.get());
  if (root.version() != kVersion) {
    return BadFile("the checkpoint has version ", root.version(), ", but onnxgrad reads version ",
                   kVersion, ". Save it with ONNX Runtime 1.19.");
  }
  const wire::Parameters* parameters = root.parameters();
  if (parameters == nullptr) return Damaged("it holds no parameters");
  if (!parameters->has_data_file()) return Reader(start.get(), main, Bytes()).Read(root);
  if (!data) {
    return BadFile("the checkpoint's weights lie in a second file, which is missing. Keep it ",
                   "beside the checkpoint, under the same name plus '.data'.");
  }
  return Reader(start.get(), main, *data).Read(root);
}

}  // namespace onnxgrad
