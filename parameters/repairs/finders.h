// The habits that call for repairs, one file each.

#ifndef ONNXGRAD_PARAMETERS_REPAIRS_FINDERS_H_
#define ONNXGRAD_PARAMETERS_REPAIRS_FINDERS_H_

#include <map>
#include <string>
#include <vector>

#include "onnxgrad/manifest.h"
#include "parameters/repairs/file_index.h"

namespace onnxgrad {

struct PlannedRepair {
  WeightRepair repair;
  std::map<std::string, std::string> notes;  // The metadata of the new initializer.
};
using Plan = std::vector<PlannedRepair>;

inline WeightRepair::Reader ReaderOf(const FileIndex::Read& read) {
  return {read.node->output(0), read.slot};
}

// Fills in `unpaired` as Repairs describes it.
Plan FindCacheBranchCopies(ModelFile& file, std::map<std::string, std::string>& unpaired);

Plan FindDynamoRepairs(FileIndex& index);
Plan FindTorchScriptMerges(FileIndex& index);
Plan FindUnmarkedMerges(FileIndex& index);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_REPAIRS_FINDERS_H_
