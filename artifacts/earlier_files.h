// What becomes of the files that the output folder holds already.

#ifndef ONNXGRAD_ARTIFACTS_EARLIER_FILES_H_
#define ONNXGRAD_ARTIFACTS_EARLIER_FILES_H_

#include <map>
#include <string>

#include "checkpoint/checkpoint.h"

namespace onnxgrad {

// Refuses to replace a manifest.json that is another program's, such as a web app's.
absl::Status CheckManifestIsOurs(const Options& options);

// New names for the checkpoints that the report's files would replace, and that could not be made
// again: those that were trained, and other programs' files of the same name. Warns of each.
std::map<std::string, std::string> CheckpointsToKeep(const Checkpoint& fresh,
                                                     const Options& options, Report& report);

// Warns of files of an earlier set that the new one neither replaces nor renames.
void WarnOfStaleFiles(const Options& options, const std::map<std::string, std::string>& renamed,
                      Report& report);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_EARLIER_FILES_H_
