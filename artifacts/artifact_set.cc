#include "artifacts/artifact_set.h"

#include <nlohmann/json.hpp>

#include "artifacts/manifest.h"
#include "ir/bytes.h"
#include "ir/status.h"

namespace onnxgrad {
namespace {

namespace fs = std::filesystem;

using Json = nlohmann::json;

// What belongs to the set, as far as can be told without a manifest.
std::vector<fs::path> UsualFiles(const fs::path& folder, const std::string& prefix) {
  std::vector<fs::path> files;
  for (const char* name :
       {"training_model.onnx", "optimizer_model.onnx", "step_model.onnx", "checkpoint",
        "checkpoint.data", "checkpoint.safetensors", "nominal_checkpoint", "manifest.json"}) {
    files.push_back(folder / (prefix + name));
  }
  return files;
}

// Throws if a field is missing or has the wrong type.
ArtifactSet FromManifest(const Json& manifest, const fs::path& folder) {
  const auto text = [](const Json& object, const char* key) {
    return object.at(key).get<std::string>();
  };
  const Json& eval = manifest.at("models").at("eval");
  ArtifactSet set{folder / text(eval, "file"), folder / text(manifest, "checkpoint")};
  for (const Json& file : manifest.at("files")) set.files.push_back(folder / text(file, "name"));
  for (const Json& input : eval.at("inputs")) {
    if (text(input, "role") == "input") set.forward_inputs.push_back(text(input, "name"));
    if (input.contains("of")) set.stored.push_back(text(input, "name"));
  }
  for (const Json& output : manifest.at("forward_outputs")) {
    set.forward_outputs.push_back({text(output, "name")});
    for (const Json& dim : output.at("shape")) {
      set.forward_outputs.back().dim_names.push_back(dim.is_string() ? dim.get<std::string>() : "");
    }
  }
  return set;
}

absl::StatusOr<ArtifactSet> ReadManifest(const fs::path& path) {
  ASSIGN_OR_RETURN(const Bytes file, Bytes::OfFile(path));
  ASSIGN_OR_RETURN(const std::string content, file.Read());
  try {
    const Json manifest = Json::parse(content);
    if (manifest.at("format_version").get<int>() > kManifestFormatVersion) {
      return BadFile(Quote(path), " was written by a newer onnxgrad. Upgrade this one.");
    }
    ArtifactSet set = FromManifest(manifest, path.parent_path());
    set.files.push_back(path);
    return set;
  } catch (const Json::exception& error) {
    return BadFile(Quote(path), " is damaged (", error.what(), "). Generate the artifacts again.");
  }
}

}  // namespace

absl::StatusOr<ArtifactSet> FindArtifacts(const fs::path& path, const std::string& prefix) {
  std::error_code absent;
  if (!fs::is_directory(path, absent)) {
    const std::string name = path.filename();
    const std::string_view suffix = "eval_model.onnx";
    return ArtifactSet{
        .eval_model = path,
        .files =
            UsualFiles(path.parent_path(),
                       name.ends_with(suffix) ? name.substr(0, name.size() - suffix.size()) : "")};
  }
  const auto named = [&](const char* name) { return path / (prefix + name); };
  if (fs::exists(named("manifest.json"), absent)) return ReadManifest(named("manifest.json"));

  ArtifactSet set{.eval_model = named("eval_model.onnx")};
  if (!fs::exists(set.eval_model, absent)) {
    return IoError(Quote(path), " holds no ", Quote(set.eval_model.filename()),
                   ". Give the folder of the artifacts, and their --prefix if they have one.");
  }
  for (const char* name : {"checkpoint.safetensors", "checkpoint"}) {
    if (fs::exists(named(name), absent)) set.checkpoint = named(name);
  }
  set.files = UsualFiles(path, prefix);
  return set;
}

}  // namespace onnxgrad
