// Tells the real positions of a sequence from its padding, by the mask or the lengths of the model.

#ifndef ONNXGRAD_LOSS_PADDING_H_
#define ONNXGRAD_LOSS_PADDING_H_

#include <optional>
#include <string>

#include "base/dim.h"
#include "onnx_io/import.h"
#include "onnxgrad/manifest.h"

namespace onnxgrad {

struct Padding {
  enum class Form : uint8_t { kMarksReal, kMarksPadding, kLengths };

  std::string name;  // Of the model's tensor that tells.
  Value value;       // That tensor: a mask such as [batch, length], or the lengths [batch].
  Form form = Form::kMarksReal;
  int64_t axis = 1;                     // Of the padded tensor.
  std::optional<StridedLength> frames;  // If the tensor counts samples, which become frames.
};

// `x` has its examples first, and `axes` are those that may be padded. `named` is
// Options::padding_mask. Gives nothing if the model has neither mask nor lengths, and refuses
// where it has one whose meaning does not show.
absl::StatusOr<std::optional<Padding>> FindPadding(Value x, const Ints& axes,
                                                   const ImportedModel& model,
                                                   const std::string& named);

// [batch, length]: true where `x` is no padding.
Value RealPositions(Value x, const Padding& padding);

// For the manifest, and back from there. The caller fills in `value`.
Settings SettingsOf(const Padding& padding);
Padding PaddingFrom(const Settings& settings, int64_t usual_axis);

}  // namespace onnxgrad

#endif  // ONNXGRAD_LOSS_PADDING_H_
