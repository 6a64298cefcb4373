// Runs a long call of the library so that other threads go on and Ctrl-C stops it.

#ifndef ONNXGRAD_PYTHON_BINDINGS_INTERRUPTIBLE_H_
#define ONNXGRAD_PYTHON_BINDINGS_INTERRUPTIBLE_H_

#include <chrono>
#include <functional>
#include <optional>

#include "bindings.h"
#include "onnxgrad/artifacts.h"

namespace onnxgrad::python {

using OnProgress = std::function<bool(const Progress&)>;

// `call` runs without the GIL, and hands its argument to the library. Throws if it fails.
inline void RunInterruptibly(const std::function<absl::Status(const OnProgress&)>& call) {
  // Taking the GIL can take milliseconds while other threads run.
  constexpr std::chrono::milliseconds kInterval(50);
  auto next_check = std::chrono::steady_clock::now() + kInterval;
  std::optional<py::error_already_set> interruption;
  absl::Status status;
  {
    const py::gil_scoped_release release;
    status = call([&](const Progress&) {
      if (interruption || std::chrono::steady_clock::now() < next_check) return !interruption;
      const py::gil_scoped_acquire acquire;
      if (PyErr_CheckSignals() != 0) interruption.emplace();
      next_check = std::chrono::steady_clock::now() + kInterval;
      return !interruption;
    });
  }
  if (interruption) throw py::error_already_set(*interruption);
  if (!status.ok()) Raise(status);
}

}  // namespace onnxgrad::python

#endif  // ONNXGRAD_PYTHON_BINDINGS_INTERRUPTIBLE_H_
