// The names of the files of an artifact set, before its prefix.

#ifndef ONNXGRAD_CHECKPOINT_FILE_NAMES_H_
#define ONNXGRAD_CHECKPOINT_FILE_NAMES_H_

namespace onnxgrad {

inline constexpr char kModelSuffix[] = "_model.onnx";  // After "training", "eval" and so on.
inline constexpr char kManifestFile[] = "manifest.json";
inline constexpr char kWeightsFile[] = "frozen_weights.data";
inline constexpr char kOrtCheckpointFile[] = "checkpoint";
inline constexpr char kOrtCheckpointDataFile[] = "checkpoint.data";
inline constexpr char kNominalCheckpointFile[] = "nominal_checkpoint";
inline constexpr char kSafetensorsFile[] = "checkpoint.safetensors";
inline constexpr char kExportPlanFile[] = "export_plan.json";
inline constexpr char kExportDataFile[] = "export_plan.data";

inline constexpr const char* kAllArtifactFiles[] = {"training_model.onnx",
                                                    "eval_model.onnx",
                                                    "optimizer_model.onnx",
                                                    "step_model.onnx",
                                                    kWeightsFile,
                                                    kOrtCheckpointFile,
                                                    kOrtCheckpointDataFile,
                                                    kNominalCheckpointFile,
                                                    kSafetensorsFile,
                                                    kManifestFile,
                                                    "prediction_model.onnx",
                                                    kExportPlanFile,
                                                    kExportDataFile,
                                                    "features_model.onnx",
                                                    "training_from_features_model.onnx",
                                                    "eval_from_features_model.onnx",
                                                    "prediction_from_features_model.onnx"};

}  // namespace onnxgrad

#endif  // ONNXGRAD_CHECKPOINT_FILE_NAMES_H_
