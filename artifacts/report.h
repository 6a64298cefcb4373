// The pieces of a printed report.

#ifndef ONNXGRAD_ARTIFACTS_REPORT_H_
#define ONNXGRAD_ARTIFACTS_REPORT_H_

#include <string>
#include <vector>

#include "onnxgrad/artifacts.h"

namespace onnxgrad {

// A row for each entry. Names that differ only in their numbers share one, unless they are few or
// differ in their notes.
std::string EntryRows(const std::vector<Report::Entry>& entries);

// The rows under a heading with their totals.
std::string WeightRows(const char* title, const std::vector<Report::Entry>& entries);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_REPORT_H_
