// What the two commands need of the operating system: signals, the terminal, their own location.

#ifndef ONNXGRAD_CLI_PROCESS_H_
#define ONNXGRAD_CLI_PROCESS_H_

#include <filesystem>
#include <vector>

namespace onnxgrad::cli {

// Makes a file size limit or a closed pipe fail the write rather than end the process, and keeps
// onnxruntime from reporting its use to Microsoft.
void PrepareProcess();

// From now on the first interruption only makes WasInterrupted true. A second one kills.
void CatchInterruptions();
bool WasInterrupted();

bool ErrorsGoToTerminal();

// This program's folder, and then the absolute folders on PATH.
std::vector<std::filesystem::path> ProgramFolders();

}  // namespace onnxgrad::cli

#endif  // ONNXGRAD_CLI_PROCESS_H_
