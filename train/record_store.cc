#include "train/record_store.h"

#include <algorithm>

namespace onnxgrad::train {

std::optional<std::string> RecordStore::Find(const WideHash& key) const {
  if (const auto found = in_memory_.find(key); found != in_memory_.end()) return found->second;
  const auto found = on_disk_.find(key);
  if (found == on_disk_.end()) return std::nullopt;
  const Place& place = found->second;
  std::string record(place.size, '\0');
  // A forked process writes into the same file, so even a sound disk may hold other bytes there.
  if (file_.ReadAt(place.offset, record) != std::ssize(record) ||
      WideHashOf(record).first != place.checksum)
    return std::nullopt;
  return record;
}

void RecordStore::Offer(const WideHash& key, const std::string& record) {
  constexpr uint64_t kBookkeeping = 112;  // A map's node, and the allocator's headers.
  if (record.size() + kBookkeeping <= limits_.memory - memory_used_) {
    in_memory_[key] = record;
    memory_used_ += record.size() + kBookkeeping;
  } else if (DeservesDisk(key, record.size())) {
    Write(key, record);
  }
}

// A first epoch looks like data that never repeats. So only the file's start is given on trust, and
// the rest goes to records that are offered for the second time.
bool RecordStore::DeservesDisk(const WideHash& key, uint64_t size) {
  constexpr uint64_t kOnTrust = uint64_t{256} << 20U;
  constexpr size_t kMostKeys = size_t{1} << 18U;  // Some 20 MiB of memory.
  if (size > disk_room_.value_or(limits_.disk)) return false;
  if (turned_away_.erase(key) > 0) return true;
  if (on_disk_.size() + turned_away_.size() >= kMostKeys) return false;
  if (file_size_ + size <= kOnTrust) return true;
  turned_away_.insert(key);
  return false;
}

void RecordStore::Write(const WideHash& key, const std::string& record) {
  if (!disk_room_) {
    std::error_code unknown;
    const std::filesystem::path folder = ScratchFolder();
    file_ = File::CreateUnnamed(folder);
    disk_room_ =
        std::min<uint64_t>(limits_.disk, std::filesystem::space(folder, unknown).available / 2);
  }
  if (record.size() > *disk_room_ || file_.Write(record) != std::ssize(record)) {
    disk_room_ = 0;
    return;
  }
  on_disk_[key] = {file_size_, record.size(), WideHashOf(record).first};
  file_size_ += record.size();
  *disk_room_ -= record.size();
}

}  // namespace onnxgrad::train
