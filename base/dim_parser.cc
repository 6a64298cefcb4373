#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "base/dim.h"

namespace onnxgrad {
namespace {

// Recursive descent. An unknown dim doubles as the error, since it spreads through arithmetic.
class DimParser {
 public:
  DimParser(const std::string& text, const std::function<Dim(const std::string&)>& lookup)
      : rest_(text), lookup_(lookup) {}

  Dim Whole() {
    const Dim dim = Sum();
    return rest_.empty() ? dim : Dim();
  }

 private:
  bool Take(const char* token) {
    rest_ = absl::StripLeadingAsciiWhitespace(rest_);
    return absl::ConsumePrefix(&rest_, token);
  }

  Dim Sum() {
    for (Dim sum = Term();;) {
      if (Take("+")) {
        sum = sum + Term();
      } else if (Take("-")) {
        sum = sum - Term();
      } else {
        return sum;
      }
    }
  }

  Dim Term() {
    for (Dim product = Factor();;) {
      if (Take("*")) {
        product = product * Factor();
      } else if (Take("//")) {
        product = FloorDiv(product, Factor());
      } else {
        return product;
      }
    }
  }

  Dim Factor() {
    if (Take("(")) {
      const Dim inner = Sum();
      return Take(")") ? inner : Dim();
    }
    size_t length = 0;
    while (length < rest_.size() && (absl::ascii_isalnum(rest_[length]) || rest_[length] == '_')) {
      ++length;
    }
    const std::string word(rest_.substr(0, length));
    rest_.remove_prefix(length);
    if (int64_t number = 0; absl::SimpleAtoi(word, &number)) return number;
    return word.empty() ? Dim() : lookup_(word);
  }

  absl::string_view rest_;
  const std::function<Dim(const std::string&)>& lookup_;
};

}  // namespace

Dim ParseDim(const std::string& text, const std::function<Dim(const std::string&)>& lookup) {
  constexpr size_t kLongest = 200;  // Also bounds the recursion.
  return text.size() > kLongest ? Dim() : DimParser(text, lookup).Whole();
}

}  // namespace onnxgrad
