// Teaches a small network the exclusive or, in plain C and without onnxruntime's headers.
//
//   python3 -c 'import onnx; onnx.save(onnx.load("xor.onnxtxt"), "xor.onnx")'
//   generate-artifacts xor.onnx -o out --target standard --loss mse
//   train_in_c path/to/libonnxruntime.so out out/checkpoint.safetensors trained.safetensors

#include <onnxgrad/train.h>
#include <stdio.h>
#include <stdlib.h>

enum { kFloat32 = 1, kRows = 4, kSteps = 300 };

static void Check(OnnxgradStatus* status) {
  if (status == NULL) return;
  fprintf(stderr, "error: %s\n", OnnxgradGetErrorMessage(status));
  OnnxgradReleaseStatus(status);
  exit(1);
}

// The value borrows `data`.
static struct OrtValue* Matrix(const OnnxgradRuntime* runtime, float* data, int64_t columns) {
  const int64_t dims[] = {kRows, columns};
  const OnnxgradTensor tensor = {kFloat32, 2, dims, data};
  struct OrtValue* value = NULL;
  Check(OnnxgradCreateValue(runtime, &tensor, &value));
  return value;
}

static const float* Elements(const OnnxgradRuntime* runtime, const struct OrtValue* value) {
  int64_t dims[2];
  OnnxgradTensor view;
  Check(OnnxgradViewValue(runtime, value, dims, 2, &view));
  return view.data;
}

int main(int argc, char** argv) {
  if (argc != 5) {
    fprintf(stderr, "usage: %s LIBONNXRUNTIME ARTIFACTS CHECKPOINT OUTPUT\n", argv[0]);
    return 2;
  }
  // An app that links onnxruntime calls OnnxgradUseRuntime, and may pass its session options.
  OnnxgradRuntime* runtime = NULL;
  OnnxgradState* state = NULL;
  OnnxgradSession* session = NULL;
  Check(OnnxgradLoadRuntime(argv[1], 1, &runtime));
  Check(OnnxgradLoadCheckpoint(argv[3], &state));
  Check(OnnxgradCreateSession(runtime, NULL, state, argv[2], &session));

  float x[kRows * 2] = {0, 0, 0, 1, 1, 0, 1, 1};
  float target[kRows] = {0, 1, 1, 0};
  struct OrtValue* x_value = Matrix(runtime, x, 2);
  struct OrtValue* target_value = Matrix(runtime, target, 1);
  const struct OrtValue* inputs[] = {x_value, target_value};
  struct OrtValue* output = NULL;

  Check(OnnxgradRegisterLinearLRScheduler(session, 10, kSteps, 0.05));
  for (int step = 0; step < kSteps; ++step) {
    Check(OnnxgradTrainStep(session, 2, inputs, 1, &output));
    Check(OnnxgradOptimizerStep(session, 1));
    Check(OnnxgradLazyResetGrad(session));
    Check(OnnxgradSchedulerStep(session));
    if (step % 100 == 0) printf("step %d: loss %g\n", step, Elements(runtime, output)[0]);
    OnnxgradReleaseValue(runtime, output);
  }
  Check(OnnxgradSaveCheckpoint(state, argv[4], 1));

  Check(OnnxgradPredict(session, 1, inputs, 1, &output));
  const float* y = Elements(runtime, output);
  for (int i = 0; i < kRows; ++i) printf("%g xor %g = %.2f\n", x[2 * i], x[2 * i + 1], y[i]);

  OnnxgradReleaseValue(runtime, output);
  OnnxgradReleaseValue(runtime, x_value);
  OnnxgradReleaseValue(runtime, target_value);
  OnnxgradReleaseSession(session);
  OnnxgradReleaseState(state);
  OnnxgradReleaseRuntime(runtime);
  return 0;
}
