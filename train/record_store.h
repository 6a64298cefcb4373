// Keeps records by their keys, in memory and beyond that in a file without a name.
//
// Nothing is evicted: epochs visit their examples in turn, so the one that was kept longest is as
// likely to come next as any.

#ifndef ONNXGRAD_TRAIN_RECORD_STORE_H_
#define ONNXGRAD_TRAIN_RECORD_STORE_H_

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "base/bytes.h"

namespace onnxgrad::train {

class RecordStore {
 public:
  // In bytes. The file also takes at most half of the space that is free when it is created.
  struct Limits {
    uint64_t memory = uint64_t{64} << 20U;
    uint64_t disk = uint64_t{8} << 30U;
  };

  RecordStore() = default;
  explicit RecordStore(Limits limits) : limits_(limits) {}

  const Limits& limits() const { return limits_; }

  // Nothing, too, if the file does not give back what was written.
  std::optional<std::string> Find(const WideHash& key) const;

  // Keeps the record if there is room for it. A disk that fails only ends the use of the disk.
  void Offer(const WideHash& key, const std::string& record);

 private:
  struct Place {
    uint64_t offset;
    uint64_t size;
    uint64_t checksum;
  };

  bool DeservesDisk(const WideHash& key, uint64_t size);
  void Write(const WideHash& key, const std::string& record);

  Limits limits_;
  std::map<WideHash, std::string> in_memory_;
  uint64_t memory_used_ = 0;

  std::map<WideHash, Place> on_disk_;
  std::set<WideHash> turned_away_;
  File file_;
  uint64_t file_size_ = 0;
  std::optional<uint64_t> disk_room_;  // Known once the file is needed.
};

}  // namespace onnxgrad::train

#endif  // ONNXGRAD_TRAIN_RECORD_STORE_H_
