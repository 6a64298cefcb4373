#include "base/dim.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <random>
#include <sstream>

namespace onnxgrad {
namespace {

Dim ParsedDim(const std::string& text) { return ParseDim(text, Dim::Symbol); }

TEST(Dim, EqualExpressionsHaveOneForm) {
  for (const auto& [text, canonical] :
       std::vector<std::pair<std::string, std::string>>{{"sequence + past", "past + sequence"},
                                                        {"8 * batch", "batch * 8"},
                                                        {"(a + b) * (a - b) + b * b", "a * a"},
                                                        {"a - a", "0"},
                                                        {"(a * 6 + 4) // 2", "a * 3 + 2"},
                                                        {"(a * b + a) // a", "b + 1"},
                                                        {"((h + 1) // 2 + 1) // 2", "(h + 3) // 4"},
                                                        {"(0 - 7) // 2", "-4"}}) {
    EXPECT_EQ(ParsedDim(text).ToString(), canonical);
  }
}

TEST(Dim, EqualityHasThreeAnswers) {
  const Dim a = Dim::Symbol("a");
  EXPECT_TRUE(Same(a + a, a * 2));
  EXPECT_TRUE(Differ(a, a + 1));
  EXPECT_TRUE(Differ(a + 2, 1));
  for (const Dim& other : {Dim::Symbol("b"), Dim(1), a * 2, Dim(), AnonymousDim(1)}) {
    EXPECT_FALSE(Same(a, other) || Differ(a, other)) << other.ToString();
  }
  EXPECT_FALSE(Same(Dim(), Dim()));
  EXPECT_TRUE(Same(AnonymousDim(1), AnonymousDim(1)));
  EXPECT_FALSE(Same(AnonymousDim(1), Dim::Symbol("?1")));
  EXPECT_FALSE(IsResolved(a + AnonymousDim(1)));
}

TEST(Dim, OverflowGrowthAndNonsenseAreUnknown) {
  constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
  const Dim a = Dim::Symbol("a");
  Dim power = a + Dim::Symbol("b");
  for (int i = 0; i < 100; ++i) power = power * power;
  for (const Dim& dim :
       {Dim(kMost) + 1, a * kMost * 2, FloorDiv(a, 0), FloorDiv(-kMost - 1, -1), power,
        ParsedDim("a +"), ParsedDim("a b"), ParsedDim(std::string(100000, '('))}) {
    EXPECT_TRUE(dim.is_unknown()) << dim.ToString();
  }
}

TEST(Dim, ProvesTheBoundsThatSlicesNeed) {
  const Dim a = Dim::Symbol("a");
  const Dim b = Dim::Symbol("b");
  EXPECT_TRUE(Same(MinDim(a, a + b), a));
  EXPECT_TRUE(Same(MaxDim(a, 0), a));
  EXPECT_TRUE(AtMost(FloorDiv(a, 2), a));
  EXPECT_TRUE(AtMost(MinDim(a, b), MaxDim(a, b)));
  EXPECT_FALSE(AtMost(0, a - b));
  EXPECT_TRUE(AtMost(0, AsSize(a - b)));
}

TEST(Dim, DifferentlyNamedDimsMayBroadcast) {
  const Dim a = Dim::Symbol("a");
  const Dim both = BroadcastDim(a, Dim::Symbol("b"));
  EXPECT_TRUE(MayBeStretched(a, both));
  EXPECT_TRUE(MayBeStretched(a, 4));
  EXPECT_FALSE(MayBeStretched(a, a));
  EXPECT_FALSE(MayBeStretched(a + 2, both));
  EXPECT_TRUE(Same(BroadcastDim(both, a), both));
}

// The property test computes in doubles, which are exact at its sizes. NaN marks sizes at which an
// expression has no meaning: a division by zero, or a broadcast that fails.
constexpr double kUndefined = std::numeric_limits<double>::quiet_NaN();
using Sizes = std::array<double, 3>;  // Of the symbols a, b and c.

double Quotient(double a, double b) { return b == 0 ? kUndefined : std::floor(a / b); }

// Evaluates a dim's text as Python would, without any help from the algebra under test.
class Evaluator {
 public:
  Evaluator(const Dim& dim, const Sizes& sizes) : text_(dim.ToString()), sizes_(sizes) {}

  double Sum() {
    double sum = Product();
    while (Next() == '+' || Next() == '-') {
      const double sign = text_.get() == '+' ? 1 : -1;
      sum += sign * Product();
    }
    return sum;
  }

 private:
  int Next() { return (text_ >> std::ws).peek(); }

  double Product() {
    double product = Factor();
    while (Next() == '*' || Next() == '/') {
      const bool divides = text_.get() == '/' && text_.get() == '/';
      product = divides ? Quotient(product, Factor()) : product * Factor();
    }
    return product;
  }

  double Factor() {
    if (int64_t number = 0; std::isdigit(Next()) != 0 && text_ >> number)
      return static_cast<double>(number);
    const int first = text_.get();
    if (first == '-') return -Factor();
    if (first == '(') return SumAndDelimiter();
    if (first != 'm') return sizes_.at(first - 'a');
    const bool is_min = text_.get() == 'i';
    text_.ignore(2);
    const double a = SumAndDelimiter();
    const double b = SumAndDelimiter();
    return is_min ? std::min(a, b) : std::max(a, b);
  }

  double SumAndDelimiter() {
    const double sum = Sum();
    text_.ignore();
    return sum;
  }

  std::istringstream text_;
  Sizes sizes_;
};

// A dim, and its true value at each of several sizes.
struct Sample {
  Dim dim;
  std::vector<double> values;
};

struct Operation {
  Dim (*symbolic)(const Dim&, const Dim&);
  double (*concrete)(double, double);
};

double Broadcast(double a, double b) {
  // Without 0 against 1, where the result is not the "max" that it prints as.
  return a == b ? (a >= 0 ? a : kUndefined) : std::min(a, b) == 1 ? std::max(a, b) : kUndefined;
}

constexpr auto kOperations = std::to_array<Operation>({
    {[](const Dim& a, const Dim& b) { return a + b; }, [](double a, double b) { return a + b; }},
    {[](const Dim& a, const Dim& b) { return a - b; }, [](double a, double b) { return a - b; }},
    {[](const Dim& a, const Dim& b) { return a * b; }, [](double a, double b) { return a * b; }},
    {FloorDiv, Quotient},
    {CeilDiv, [](double a, double b) { return b > 0 ? std::ceil(a / b) : kUndefined; }},
    {MinDim, [](double a, double b) { return std::min(a, b); }},
    {MaxDim, [](double a, double b) { return std::max(a, b); }},
    {BroadcastDim, Broadcast},
});

Sample Apply(const Operation& operation, const Sample& a, const Sample& b) {
  Sample result{operation.symbolic(a.dim, b.dim)};
  for (size_t i = 0; i < a.values.size(); ++i) {
    const bool usable = std::abs(a.values[i]) < 1e5 && std::abs(b.values[i]) < 1e5;
    result.values.push_back(usable ? operation.concrete(a.values[i], b.values[i]) : kUndefined);
  }
  return result;
}

std::vector<Sample> Leaves(const std::vector<Sizes>& points) {
  std::vector<Sample> leaves;
  for (const char symbol : {'a', 'b', 'c', 'a', 'b'}) {
    Sample& leaf = leaves.emplace_back(Sample{Dim::Symbol({symbol})});
    for (const Sizes& sizes : points) leaf.values.push_back(sizes.at(symbol - 'a'));
  }
  for (const int constant : {-2, 0, 1, 2, 3, 4}) {
    leaves.push_back({constant, std::vector<double>(points.size(), constant)});
  }
  return leaves;
}

// Returns whether a bound between symbolic dims was claimed.
bool CheckClaims(const Sample& a, const Sample& b) {
  const bool at_most = AtMost(a.dim, b.dim);
  const bool same = Same(a.dim, b.dim);
  const bool differ = Differ(a.dim, b.dim);
  for (size_t i = 0; i < a.values.size(); ++i) {
    const double x = a.values[i];
    const double y = b.values[i];
    if (std::isnan(x) || std::isnan(y)) continue;
    EXPECT_FALSE((at_most && x > y) || (same && x != y) || (differ && x == y))
        << a.dim.ToString() << " is " << x << " and " << b.dim.ToString() << " is " << y
        << "; at most " << at_most << ", same " << same << ", differ " << differ;
  }
  return at_most && !same && !a.dim.constant() && !b.dim.constant();
}

TEST(Dim, RandomExpressionsAndClaimsHoldAtConcreteSizes) {
  std::mt19937 random(20);
  const auto pick = [&random](const auto& list) { return list[random() % list.size()]; };
  constexpr std::array<double, 9> kSizes = {0, 1, 1, 2, 3, 4, 5, 7, 12};
  int bounds = 0;
  for (int round = 0; round < 400 && !HasFailure(); ++round) {
    std::vector<Sizes> points(12);
    for (Sizes& sizes : points) sizes = {pick(kSizes), pick(kSizes), pick(kSizes)};
    std::vector<Sample> pool = Leaves(points);
    for (int step = 0; step < 25; ++step) {
      const Sample a = pick(pool);
      const Sample b = pick(pool);
      const Sample result = Apply(pick(kOperations), a, b);
      if (result.dim.is_unknown()) continue;
      for (size_t i = 0; i < points.size(); ++i) {
        if (std::isnan(result.values[i])) continue;
        ASSERT_EQ(Evaluator(result.dim, points[i]).Sum(), result.values[i])
            << result.dim.ToString() << " from " << a.dim.ToString() << " and " << b.dim.ToString()
            << " at " << testing::PrintToString(points[i]);
      }
      for (const Sample& other : {a, b, pick(pool)}) {
        bounds += static_cast<int>(CheckClaims(result, other)) +
                  static_cast<int>(CheckClaims(other, result));
      }
      pool.push_back(result);
    }
  }
  EXPECT_GT(bounds, 1000);
}

}  // namespace
}  // namespace onnxgrad
