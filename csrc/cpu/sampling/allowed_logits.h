// The capped logits of the classes that a row's bitmask allows, side by side and in order. Sampling
// from them takes time in proportion to their number.
#pragma once

#include <bit>

#include "cpu/parallel.h"
#include "cpu/sampling/segmented_row.h"
#include "cpu/workspace.h"
#include "math/sampling/cap_and_mask.h"

namespace torchext {

template <class ComputeType>
class AllowedLogits {
  using Vector = Vec<ComputeType>;
  static constexpr int kLaneCount = Vector::kLaneCount;

 public:
  AllowedLogits(BumpAllocator& allocator, int64_t class_count)
      : class_count_(class_count),
        logits_(allocator.allocate<ComputeType>(class_count)),
        words_(allocator.allocate<Word>(ceil_div(class_count, kClassesPerWord))) {}

  template <class StorageType>
  void load(const CapAndMask& cap_and_mask, const RowCoordinates& row, const StorageType* values,
            bool is_split) {
    has_bitmask_ = cap_and_mask.bitmask.is_present();
    size_ = class_count_;
    if (!has_bitmask_) return store_capped(cap_and_mask.softcap, values, is_split);
    list_words(BitmaskRow(cap_and_mask, row));
    store_allowed(values);
    if (size_ == 0) logits_[size_++] = -infinity<ComputeType>();
    if (cap_and_mask.softcap.is_enabled()) store_capped(cap_and_mask.softcap, logits_, is_split);
  }

  // If no class is allowed, they are a single -inf.
  const ComputeType* get_logits() const { return logits_; }
  int64_t get_size() const { return size_; }

  // The class of a logit. The end of the logits gives class_count.
  int64_t get_class_index(int64_t index) const {
    if (!has_bitmask_) return index;
    if (index == size_) return class_count_;
    const Word& word =
        std::ranges::upper_bound(words_, words_ + word_count_, index, {}, &Word::begin)[-1];
    uint32_t bits = word.bits;
    for (int64_t i = word.begin; i < index; ++i) bits &= bits - 1;
    return word.first_class + std::countr_zero(bits);
  }

 private:
  // A word of the bitmask that is not 0.
  struct Word {
    int64_t first_class;
    int64_t begin;  // In logits_.
    uint32_t bits;
  };

  // A branch on each word would be mispredicted, and the list tells which logits to prefetch.
  void list_words(BitmaskRow bitmask) {
    Word* end = words_;
    const auto append = [&](int64_t word_index, uint32_t bits) {
      end->first_class = word_index * kClassesPerWord, end->bits = bits;
      end += bits != 0;
    };
    const int64_t last = (class_count_ - 1) / kClassesPerWord;
    for (int64_t i = 0; i < last; ++i) append(i, bitmask.load_word(i));
    append(last, bitmask.load_word(last) & ~0u >> (-class_count_ & (kClassesPerWord - 1)));
    word_count_ = end - words_;
  }

  template <class StorageType>
  void store_allowed(const StorageType* values) {
    constexpr int kPrefetchWordCount = kSamplerPrefetchClassCount / kClassesPerWord;
    ComputeType* end = logits_;
    for (int64_t i = 0, word_count = word_count_; i < word_count; ++i) {
      const int64_t next_class =
          words_[std::min(i + kPrefetchWordCount, word_count - 1)].first_class;
      for (size_t bytes = 0; bytes < kClassesPerWord * sizeof(StorageType);
           bytes += kCacheLineBytes)
        prefetch(values + next_class, bytes);
      words_[i].begin = end - logits_;
      uint32_t bits = words_[i].bits;
      const StorageType* source = values + words_[i].first_class;
      if (words_[i].first_class + kClassesPerWord > class_count_) {
        for (; bits; bits &= bits - 1)
          *end++ = convert<ComputeType>(source[std::countr_zero(bits)]);
        break;
      }
#pragma GCC unroll 16
      for (int first = 0; first < kClassesPerWord; first += kLaneCount) {
        end += compress(end, bits >> first & ((1u << kLaneCount) - 1),
                        load_vector<ComputeType>(source + first));
      }
    }
    size_ = end - logits_;
  }

  template <class StorageType>
  void store_capped(Softcap softcap, const StorageType* values, bool is_split) const {
    const SegmentedRow<ComputeType, StorageType> row(values, size_, 0);
    const auto store_range = [=, logits = logits_](int64_t begin, int64_t end) {
      const FlushSubnormals flush;
      const Softcap local_softcap = softcap;  // The stores could alias the closure.
      for (int64_t segment = begin; segment < end; ++segment) {
        row.for_each_vector(segment,
                            [&](Vector x, int64_t i) { local_softcap.apply(x).store(logits + i); });
      }
    };
    parallel_for(row.get_segment_count(), is_split ? kSegmentExpCost : 0, store_range);
  }

  int64_t class_count_;
  ComputeType* logits_;
  Word* words_;

  // The current row.
  bool has_bitmask_ = false;
  int64_t size_ = 0, word_count_ = 0;
};

}  // namespace torchext
