// What every driver tells onnxruntime about the sessions that it opens.

#ifndef ONNXGRAD_RUNTIME_H_
#define ONNXGRAD_RUNTIME_H_

#include <array>

namespace onnxgrad {

// Entries of the session's configuration that are "1", unless the user has set them.
inline constexpr std::array kSessionSwitches = {
    // The sessions take turns. By default, one's threads would spin while the next needs the cores.
    "session.force_spinning_stop",
    // Integer kernels round differently, and would replace other nodes in training than in eval.
    "session.disable_quant_qdq",
    // With that switch alone, quantized weights are unpacked on loading, and stay so.
    "session.disable_qdq_constant_folding",
    // Each frozen weight would get a packed copy for each direction, to save a twentieth of the
    // time.
    "session.disable_prepacking",
};

// A driver skips an update whose gradients are not finite, and fails at this many in a row. A
// dynamic loss scale has fallen by a factor of a million by then.
inline constexpr int kMostSkippedSteps = 10;

// The optimizer's state that sets a dynamic loss scale. The training model reads it too. Like a
// 16-bit weight's remainder, it may start at zero at any step.
inline constexpr char kLossScaleState[] = "loss_scale";
inline constexpr char kRemainderState[] = "remainder";

// Keys in a training model's metadata_props; docs/artifacts.md describes both. The first holds a
// model, in base64, that gives a batch's weight among accumulated ones as kWeigherOutput, from the
// data inputs in their order, which it calls input0, input1 and so on. The second names the
// initializer from which all noise follows.
inline constexpr char kWeigherKey[] = "onnxgrad.weigher";
inline constexpr char kWeigherOutput[] = "output";
inline constexpr char kNoiseKey[] = "onnxgrad.noise";

// That initializer: an int64[2] which a driver overrides with its seed and its count of train
// steps, each below 2^32. With the initializer's own values, the graph draws a seed.
inline constexpr char kNoiseInput[] = "onnxgrad.noise_key";

// A set whose frozen part is worth caching has further models. The first computes that part's
// results, the features. The others are named as the usual ones with this suffix, and take the
// features as further inputs. The key is in the first's metadata_props; see docs/artifacts.md.
inline constexpr char kFeaturesModel[] = "features";
inline constexpr char kFromFeatures[] = "_from_features";
inline constexpr char kFeatureLayoutKey[] = "onnxgrad.features";

// The last input of a features model that takes a mask: how many positions of each example count.
inline constexpr char kLengthsInput[] = "onnxgrad.lengths";

// A key in an optimizer model's metadata_props. It holds a model, in base64, that makes the same
// update to any slice of a flattened parameter, which it calls kSliceParameter.
inline constexpr char kSliceUpdateKey[] = "onnxgrad.slice_update";
inline constexpr char kSliceParameter[] = "slice";

// The optimizer model's last output if it skips bad steps, and an input of the slices' model.
inline constexpr char kGradientNorm[] = "grad_norm";

// A key in each model's metadata_props, whose value is the same for the models of one set.
inline constexpr char kSetKey[] = "onnxgrad.set";

}  // namespace onnxgrad

#endif  // ONNXGRAD_RUNTIME_H_
