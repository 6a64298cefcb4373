#include "shape/einsum.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/text.h"

namespace onnxgrad {

std::optional<EinsumEquation> ParseEinsum(const NodeView& n) {
  const std::string ellipsis = "...";
  std::string text = n.String("equation");
  std::erase(text, ' ');
  const auto refuse = [&] {
    n.builder().Fail(Text("the equation ", Quote(text), " does not fit the ranks of its inputs"));
    return std::nullopt;
  };
  const std::vector<std::string> sides = absl::StrSplit(text, "->");
  EinsumEquation equation{.inputs = absl::StrSplit(sides[0], ','),
                          .unused_letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"};
  if (sides.size() > 2 || equation.inputs.size() != n.inputs().size()) return refuse();
  std::erase_if(equation.unused_letters, [&](char c) { return absl::StrContains(text, c); });

  // Letters for the ellipses, which broadcast, and so are aligned at their ends.
  std::string batch;
  for (size_t i = 0; i < equation.inputs.size(); ++i) {
    std::string& term = equation.inputs[i];
    if (const size_t at = term.find(ellipsis); at != std::string::npos) {
      const int64_t count = n.x(i).rank() - std::ssize(term) + std::ssize(ellipsis);
      if (count < 0 || count > std::ssize(batch) + std::ssize(equation.unused_letters)) {
        return refuse();
      }
      while (std::ssize(batch) < count) {
        batch.insert(0, 1, equation.unused_letters[0]);
        equation.unused_letters.erase(0, 1);
      }
      term.replace(at, ellipsis.size(), batch.substr(batch.size() - count));
    }
    if (std::ssize(term) != n.x(i).rank() || !std::ranges::all_of(term, absl::ascii_isalpha)) {
      return refuse();
    }
  }

  if (sides.size() == 2) {
    equation.output = sides[1];
    if (const size_t at = equation.output.find(ellipsis); at != std::string::npos) {
      equation.output.replace(at, ellipsis.size(), batch);
    }
  } else {
    for (const char c : text) {
      if (absl::ascii_isalpha(c) && std::ranges::count(text, c) == 1) equation.output += c;
    }
    std::ranges::sort(equation.output);
    equation.output.insert(0, batch);
  }
  const std::string letters = absl::StrJoin(equation.inputs, "");
  for (const char c : equation.output) {
    if (!absl::StrContains(letters, c) || std::ranges::count(equation.output, c) > 1)
      return refuse();
  }
  return equation;
}

}  // namespace onnxgrad
