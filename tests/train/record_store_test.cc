#include "train/record_store.h"

#include <gtest/gtest.h>

namespace onnxgrad::train {
namespace {

constexpr uint64_t kRecordSize = uint64_t{32} << 20U;

std::string RecordFor(uint64_t number) {
  std::string record(kRecordSize, static_cast<char>(number));
  return record;
}

TEST(RecordStore, GivesMoreThanTheStartOfItsFileOnlyToWhatComesAgain) {
  constexpr uint64_t kOnTrust = 8;
  RecordStore store({.memory = 0, .disk = (kOnTrust + 1) * kRecordSize});
  for (uint64_t number = 0; number < kOnTrust + 2; ++number)
    store.Offer({number, 0}, RecordFor(number));
  EXPECT_TRUE(store.Find({kOnTrust - 1, 0}) == RecordFor(kOnTrust - 1));
  EXPECT_FALSE(store.Find({kOnTrust, 0}).has_value());

  for (const uint64_t number : {kOnTrust, kOnTrust + 1})
    store.Offer({number, 0}, RecordFor(number));
  EXPECT_TRUE(store.Find({kOnTrust, 0}) == RecordFor(kOnTrust));
  EXPECT_FALSE(store.Find({kOnTrust + 1, 0}).has_value()) << "it exceeds the limit";
}

}  // namespace
}  // namespace onnxgrad::train
