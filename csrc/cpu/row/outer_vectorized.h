// The schedule for short rows and for strided classes: the lanes of a vector are adjacent rows.
#pragma once

#include "cpu/row/block_sums.h"
#include "cpu/row/row_batch.h"
#include "cpu/workspace.h"

namespace torchext {

// A tile is up to kStagedClassCount classes of one wide vector of rows.
template <class Op, class ComputeType>
class OuterVectorized {
 public:
  using Vector = WideVec<ComputeType>;

 private:
  using Operands = OperandsOf<Op>;
  static constexpr int kLaneCount = Vector::kLaneCount;

 public:
  static constexpr int kTileClassCount = kStagedClassCount;
  static constexpr int kMaxVectorCount = kBatchVectorCount<ComputeType>;
  static constexpr size_t kTileBufferBytes = Operands::kCount * kStagedClassCount * sizeof(Vector);

  static int64_t get_tile_count(int64_t class_count) {
    return ceil_div(class_count, kStagedClassCount);
  }

  // A whole batch reads several adjacent cache lines of each strided class.
  static int get_batch_size(const Op& op) {
    if (!kHasTwoPasses || !is_row_major(op.input)) return kMaxBatchSize<ComputeType>;
    const int64_t vector_bytes = std::max<int64_t>(op.class_count, 1) * sizeof(Vector);
    return std::clamp<int>(kMaxOuterTwoPassBytes / vector_bytes, 1, kMaxVectorCount) * kLaneCount;
  }

  // For the whole batch.
  static int64_t get_cache_size(const Op& op) {
    if (!kHasTwoPasses || op.class_count > kMaxCachedClassCount) return 0;
    if (!Op::kCachesExp && has_adjacent_rows(op.input)) return 0;
    return Operands::kCount * op.class_count * get_batch_size(op);
  }

  OuterVectorized(const Op& op, const RowBatch<ComputeType>& batch, ComputeType* cache)
      : batch_(batch), class_count_(op.class_count), batch_cache_(cache) {
    op.get_tile_operands().for_each([&]<class Ref>(const Ref& operand) {
      constexpr int I = kOperandIndex<Op, Ref>;
      direct_data_[I] = nullptr;
      prefetch_streams_[I] = {};
      if (Ref::kKind == OperandKind::kPrefixMask || !operand.is_present()) return;
      offsets_[I] = batch.get_offset(operand, 0);
      prefetch_streams_[I] = make_prefetch_stream<ComputeType>(operand, offsets_[I], class_count_);
      const bool is_staged = Ref::kKind == OperandKind::kOutput ? aliases_input(op, operand)
                                                                : cache && !Op::kCachesExp;
      if (!is_staged && has_adjacent_rows(operand))
        direct_data_[I] = operand.template get_pointer<ComputeType>(offsets_[I]);
    });
  }

  // Whether the map pass finds the tiles as the reduce pass left them.
  bool is_cached() const { return batch_cache_; }

  template <bool kIsMapPass>
  class Tile;

  // Calls f(tile, tile index).
  template <bool kIsMapPass, class F>
  TORCHEXT_INLINE void for_each_tile(int64_t begin, int64_t end, ComputeType* buffer, F f) const {
    for (int64_t t = begin; t < end; ++t) {
      const int64_t first_class = t * kStagedClassCount;
      const int size = std::min<int64_t>(kStagedClassCount, class_count_ - first_class);
      for (int row = 0; row < batch_.get_size(); row += kLaneCount) {
        if (batch_cache_)
          buffer =
              batch_cache_ + (row * class_count_ + first_class * kLaneCount) * Operands::kCount;
        Tile<kIsMapPass> tile(*this, row, first_class, size, buffer);
        f(tile, t);
      }
    }
  }

  // Operands of the compute type whose rows are adjacent are used in place, and others are staged.
  template <bool kIsMapPass>
  class Tile {
   public:
    using ValueType = Vector;

    TORCHEXT_INLINE Tile(const OuterVectorized& schedule, int row, int64_t first_class, int size,
                         ComputeType* buffer)
        : schedule_(schedule),
          row_(row),
          row_count_(std::min(kLaneCount, schedule.batch_.get_size() - row)),
          first_class_(first_class),
          size_(size),
          buffer_(buffer) {
#pragma GCC unroll 8
      for (int i = 0; i < Operands::kCount; ++i) values_[i] = get_staged_values(i);
    }

    // The tile's rows of the batch's per-row values.
    template <class Fields>
    TORCHEXT_INLINE const Fields& load_rows(const Fields* vectors) const {
      return vectors[unsigned(row_) / kLaneCount];
    }

    template <class Fields>
    TORCHEXT_INLINE void store_rows(Fields* vectors, const Fields& fields) const {
      vectors[unsigned(row_) / kLaneCount] = fields;
    }

    template <class Ref, int I = kOperandIndex<Op, Ref>>
    TORCHEXT_INLINE void load(const Ref& operand) {
      if constexpr (Ref::kKind == OperandKind::kPrefixMask) {
        alignas(Vector) ComputeType lengths[kLaneCount];
        schedule_.batch_.read_lengths_in_tile(operand, row_, row_count_, first_class_, size_,
                                              lengths, kLaneCount);
        const Vector length = Vector::load(lengths);
        values_[I] = get_staged_values(I);
        for (int c = 0; c < size_; ++c)
          select(Vector(c) < length, Vector(1), Vector(0)).store(values_[I].at(c));
      } else if (is_direct(I)) {
        values_[I] = get_direct_values(operand);
      } else {
        values_[I] = get_staged_values(I);
        gather_tile(operand, get_strided_tile(operand), values_[I].data);
      }
    }

    template <class Ref, int I = kOperandIndex<Op, Ref>>
    TORCHEXT_INLINE void store(const Ref& output) {
      if (output.is_present() && !is_direct(I))
        scatter_tile(output, get_strided_tile(output), values_[I].data);
    }

    template <class Ref, class F, class... Sources>
    TORCHEXT_INLINE void set(const Ref& operand, F f, const Sources&...) {
      const auto read = make_reader<Sources...>(f);
      const auto write = make_writer(operand);
      for (int64_t c = 0; c < size_; ++c) write(c, read(c));
    }

    template <class Ref, class F, class... Sources>
    TORCHEXT_INLINE Vector set_and_sum(const Ref& output, F f, const Sources&...) {
      const auto read = make_reader<Sources...>(f);
      return sum_in_blocks(
          size_, [&, write = make_writer(output)](int64_t c) __attribute__((always_inline)) {
            const Vector value = read(c);
            write(c, value);
            return value;
          });
    }

    template <class First, class Second, class F, class... Sources>
    TORCHEXT_INLINE void set_pair(const First& first, const Second& second, F f,
                                  const Sources&...) {
      const auto read = make_reader<Sources...>(f);
      const auto write_first = make_writer(first);
      const auto write_second = make_writer(second);
      for (int64_t c = 0; c < size_; ++c) {
        const Array<Vector, 2> pair = read(c);
        write_first(c, pair[0]), write_second(c, pair[1]);
      }
    }

    template <class F, class... Sources>
    TORCHEXT_INLINE auto sum(F f, const Sources&...) {
      return sum_in_blocks(size_, make_reader<Sources...>(f));
    }

    template <class F, class Ref>
    TORCHEXT_INLINE auto sum_without_label(F f, const Ref&) {
      const auto read = make_reader<Ref>(f);
      Vector label(-1);
      if (schedule_.batch_.get_params().separates_label)
        label = schedule_.batch_.template load_labels_in_tile<Vector>(row_, first_class_);
      Vec<ComputeType> class_index(0);
      return sum_in_blocks(size_, [&](int64_t c) __attribute__((always_inline)) {
        const auto is_other = label != Vector::generate([&](int) { return class_index; });
        class_index = class_index + Vec<ComputeType>(1);
        const auto omit_label = [&](const Vector& term) {
          return select(is_other, term, Vector(0));
        };
        return apply_elementwise(omit_label, read(c));
      });
    }

    template <class Ref>
    TORCHEXT_INLINE Vector max(const Ref&) {
      const Values values = values_[kOperandIndex<Op, Ref>];
      Vector tile_max = Vector::load(values.at(0));
      for (int64_t c = 1; c < size_; ++c) tile_max = maximum(tile_max, Vector::load(values.at(c)));
      return tile_max;
    }

    template <class Ref>
    TORCHEXT_INLINE Vector find_negated_argmax(const Ref&, const Vector& tile_max) const {
      Vector first = Vector(Limits<Vector>::max());
      for (int c = size_ - 1; c >= 0; --c) {
        const Vector x = Vector::load(values_[kOperandIndex<Op, Ref>].at(c));
        first = select(x == tile_max, Vector(first_class_ + c), first);
      }
      return -first;
    }

    template <class Ref>
    TORCHEXT_INLINE void add_at_label(const Ref&, const Vector& first, const Vector& second) {
      const Values values = values_[kOperandIndex<Op, Ref>];
      if (size_ <= kMaxComparedClassCount) {
        const auto label =
            schedule_.batch_.template load_labels_in_tile<Vector>(row_, first_class_);
        Vec<ComputeType> class_index(0);
        for (int c = 0; c < size_; ++c, class_index = class_index + Vec<ComputeType>(1)) {
          const auto is_label = label == Vector::generate([&](int) { return class_index; });
          const Vector value = Vector::load(values.at(c));
          select(is_label, (value + first) + second, value).store(values.at(c));
        }
      } else {
        alignas(Vector) ComputeType first_lanes[kLaneCount], second_lanes[kLaneCount];
        first.store(first_lanes), second.store(second_lanes);
        ComputeType discarded = 0;
        for (int i = 0; i < kLaneCount; ++i) {
          // Choosing an address avoids a branch that would be mispredicted.
          const uint64_t index = schedule_.batch_.get_label_class_index(row_ + i) - first_class_;
          ComputeType& value = *(index < uint64_t(size_) ? values.at(index) + i : &discarded);
          value = (value + first_lanes[i]) + second_lanes[i];
        }
      }
    }

    template <class Ref>
    TORCHEXT_INLINE void add_at_labels(const Ref& output, const TensorRef& amounts,
                                       const Vector& factor, const SortedLabels&) {
      if (schedule_.batch_.get_params().label_count == 1) {
        const typename RowBatch<ComputeType>::template Accessor<Vector> accessor(schedule_.batch_,
                                                                                 row_);
        return add_at_label(output, Vector(0), multiply_or_zero(accessor.load(amounts), factor));
      }
      const Values values = values_[kOperandIndex<Op, Ref>];
      if (const ComputeType* sums = schedule_.batch_.get_amount_sums(row_, first_class_)) {
        for (int c = 0; c < size_; ++c)
          (Vector::load(values.at(c)) + Vector::load(sums + c * kLaneCount) * factor)
              .store(values.at(c));
        return;
      }
      alignas(Vector) ComputeType factors[kLaneCount];
      factor.store(factors);
      for (int i = 0; i < row_count_; ++i) {
        schedule_.batch_.add_at_labels(row_ + i, first_class_, size_, amounts, factors[i],
                                       values.data + i, values.class_stride);
      }
    }

   private:
    struct Values {
      ComputeType* data;
      int64_t class_stride;

      TORCHEXT_INLINE ComputeType* at(int64_t c) const { return data + c * class_stride; }
    };

    TORCHEXT_INLINE bool is_direct(int i) const {
      return schedule_.direct_data_[i] && row_count_ == kLaneCount;
    }

    TORCHEXT_INLINE Values get_staged_values(int i) const {
      return {buffer_ + i * size_ * kLaneCount, kLaneCount};
    }

    template <class Ref>
    TORCHEXT_INLINE Values get_direct_values(const Ref& operand) const {
      ComputeType* first_row = schedule_.direct_data_[kOperandIndex<Op, Ref>] + row_;
      return {first_row + first_class_ * operand.class_stride, operand.class_stride};
    }

    template <class Ref>
    TORCHEXT_INLINE StridedTile get_strided_tile(const Ref& operand) const {
      const int64_t row_stride = operand.row_strides[0];
      const int64_t offset = schedule_.offsets_[kOperandIndex<Op, Ref>] + row_ * row_stride +
                             first_class_ * operand.class_stride;
      return {{offset, row_stride, row_count_}, operand.class_stride, size_};
    }

    // Spreading the prefetches over a formula's loop overlaps memory latency with its arithmetic.
    template <int I>
    TORCHEXT_INLINE auto make_prefetcher() const {
      const int64_t first_step =
          first_class_ * kMaxVectorCount + unsigned(row_) / kLaneCount * size_;
      return [=, stream = schedule_.prefetch_streams_[I]](int64_t c)
                 __attribute__((always_inline)) {
                   const uint64_t step = first_step + c;
                   const int64_t offset = step / kMaxVectorCount * stream.burst_bytes +
                                          step % kMaxVectorCount * stream.step_bytes;
                   prefetch_vector<Vector>(stream.start, offset);
                 };
    }

    template <class Ref, int I = kOperandIndex<Op, Ref>>
    TORCHEXT_INLINE auto make_loader() const {
      constexpr bool kIsFirstRead = !(kIsMapPass && kHasReducePass<Op>);
      return [values = values_[I], prefetch_class = make_prefetcher<I>()](int64_t c)
                 __attribute__((always_inline)) {
                   if constexpr (kIsFirstRead && Ref::kKind == OperandKind::kInput)
                     prefetch_class(c);
                   return Vector::load(values.at(c));
                 };
    }

    template <class... Sources, class F>
    TORCHEXT_INLINE auto make_reader(const F& f) const {
      return [&f, ... load = make_loader<Sources>()](int64_t c)
                 __attribute__((always_inline)) { return f(load(c)...); };
    }

    // Call this after make_reader, since it moves a source that is also the destination.
    template <class Ref, int I = kOperandIndex<Op, Ref>>
    TORCHEXT_INLINE auto make_writer(const Ref& operand) {
      constexpr bool kIsOutput = Ref::kKind == OperandKind::kOutput;
      values_[I] = kIsOutput && kIsMapPass && is_direct(I) ? get_direct_values(operand)
                                                           : get_staged_values(I);
      return [values = values_[I], prefetch_class = make_prefetcher<I>()](
                 int64_t c, const Vector& x) __attribute__((always_inline)) {
        if constexpr (kIsOutput && (!kIsMapPass || !Op::kCachesExp)) prefetch_class(c);
        x.store(values.at(c));
      };
    }

    const OuterVectorized& schedule_;
    int row_, row_count_;
    int64_t first_class_;
    int size_;
    ComputeType* buffer_;
    Values values_[Operands::kCount];
  };

 private:
  static constexpr bool kHasTwoPasses = Op::kHasMapPass && kHasReducePass<Op>;

  static bool has_adjacent_rows(const TensorRef& operand) {
    return operand.dtype == kDtypeOf<ComputeType> && operand.row_strides[0] == 1;
  }

  const RowBatch<ComputeType>& batch_;
  int64_t class_count_;
  ComputeType* batch_cache_;
  int64_t offsets_[Operands::kCount];
  ComputeType* direct_data_[Operands::kCount];
  PrefetchStream prefetch_streams_[Operands::kCount];
};

}  // namespace torchext
