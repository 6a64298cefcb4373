#include "parameters/tables.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "base/dtype.h"

namespace onnxgrad {
namespace {

using Numbers = std::vector<double>;

constexpr int64_t kShortestRow = 7;  // In a shorter one, noise could pass for a pattern.
constexpr int64_t kLongRow = 128;

Numbers Read(const Tensor& tensor, int64_t first, int64_t count, int64_t step = 1) {
  const uint64_t width = BitWidth(tensor.dtype) / 8;
  const int64_t run = step == 1 ? count : 1;
  Numbers numbers;
  for (int64_t i = 0; i < count; i += run) {
    const Tensor part{.dtype = tensor.dtype,
                      .data = tensor.data.Sub((first + i * step) * width, run * width)};
    for (const Element& element : ReadElements(part, run).value_or(Contents()))
      numbers.push_back(element.real.value_or(0));
  }
  return numbers;
}

// In a sinusoid, the sum of an element's two neighbours is a fixed multiple of the element.
bool IsSinusoid(Numbers row) {
  constexpr double kMostError = 0.15;  // Noise has 1.4, and a Hann window of 64 points about 0.1.
  const double mean = std::accumulate(row.begin(), row.end(), 0.0) / std::ssize(row);
  for (const double offset : {0.0, mean}) {
    double spread = 0, squares = 0, products = 0, sums = 0;
    for (size_t i = 1; i + 1 < row.size(); ++i) {
      const double x = row[i] - offset;
      const double sum = row[i - 1] + row[i + 1] - 2 * offset;
      spread += (row[i] - mean) * (row[i] - mean);
      squares += x * x;
      products += x * sum;
      sums += sum * sum;
    }
    if (sums - products * products / squares < kMostError * kMostError * spread) return true;
  }
  return false;
}

bool IsSymmetric(const Numbers& row) {
  const auto mirrors = [](double a, double b) { return std::abs(a - b) <= 1e-5 * std::abs(a); };
  return std::ranges::count(row, 0) * 2 < std::ssize(row) &&
         std::equal(row.begin(), row.end(), row.rbegin(), mirrors);
}

// Whether the lines that `read` gives are all waves. Those of one repeated number tell nothing.
bool AreWaves(int64_t lines, const std::function<Numbers(int64_t line)>& read) {
  constexpr int64_t kSamples = 5;
  bool any = false;
  for (int64_t i = 0; i < std::min(lines, kSamples); ++i) {
    const Numbers line = read(lines <= kSamples ? i : (2 * i + 1) * lines / (2 * kSamples));
    const auto [least, most] = std::minmax_element(line.begin(), line.end());
    if (line.empty() || *most - *least < 1e-9) continue;
    if (!IsSinusoid(line) && !IsSymmetric(line)) return false;
    any = true;
  }
  return any;
}

bool IsFilterBank(const Tensor& tensor, int64_t count) {
  const auto is_negative = [](double x) { return x < 0; };
  if (count < kLongRow || std::ranges::any_of(Read(tensor, 0, 16), is_negative)) return false;
  Numbers start = Read(tensor, 0, std::min<int64_t>(count, 1 << 14));
  const size_t zeros = std::erase(start, 0);
  return zeros > 4 * start.size() && std::ranges::none_of(start, is_negative) &&
         std::ranges::adjacent_find(start, std::not_equal_to()) != start.end();
}

}  // namespace

Table RecognizeTable(const Tensor& tensor, bool also_columns) {
  Ints dims = tensor.dims;
  std::erase(dims, 1);
  const int64_t count = ElementCount(dims).value_or(0);
  if (dims.empty() || count == 0) return Table::kNone;
  const int64_t length = dims.back();
  if (dims.size() == 1 && length > kShortestRow && length <= kLongRow) {
    Numbers counting(length);
    std::iota(counting.begin(), counting.end(), 0);
    if (Read(tensor, 0, length) == counting) return Table::kCounting;
  }
  // The middle of a row, where a window is not zero.
  const int64_t margin = std::max<int64_t>(length - kLongRow, 0) / 2;
  const auto row = [&](int64_t i) {
    return Read(tensor, i * length + margin, length - 2 * margin);
  };
  if (length >= kShortestRow && AreWaves(count / length, row))
    return length < kLongRow ? Table::kWaves : Table::kLongWaves;
  const auto column = [&](int64_t i) {
    // Some tables keep one of their first rows for padding, and have zeros there.
    const int64_t first = dims[0] >= kShortestRow + 2 ? 2 : 0;
    return Read(tensor, first * length + i, std::min<int64_t>(dims[0] - first, 16), length);
  };
  if (also_columns && dims.size() == 2 && dims[0] >= kShortestRow && AreWaves(length, column))
    return Table::kWaves;
  return dims.size() == 2 && IsFilterBank(tensor, count) ? Table::kFilterBank : Table::kNone;
}

}  // namespace onnxgrad
