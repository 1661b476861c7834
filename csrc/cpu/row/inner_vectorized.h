// The schedule for long, nearly contiguous rows: the lanes of a vector are adjacent classes.
#pragma once

#include <bit>

#include "cpu/row/block_sums.h"
#include "cpu/row/row_batch.h"
#include "cpu/workspace.h"

namespace torchext {

// A tile is computed in wide vectors, whose parts are consecutive classes of one row. With
// kIsGrouped, each part has a row of its own instead, so that several short rows share a tile's
// tests and loops, and hide the latency of each other's reductions.
template <class Op, class ComputeType, bool kIsGrouped>
class InnerVectorized {
 public:
  using Vector = Vec<ComputeType>;

 private:
  using Wide = WideVec<ComputeType>;
  using Operands = OperandsOf<Op>;
  static constexpr int kLaneCount = Vector::kLaneCount;
  static constexpr int kGroupSize = kIsGrouped ? kWideVectorCount : 1;
  static_assert(kGroupSize <= kLaneCount, "A group's per-row values are lanes of one vector.");
  // The classes of one row in a wide vector.
  static constexpr int kStep = Wide::kLaneCount / kGroupSize;
  static constexpr int kTileSize = kInnerTileVectorCount * Wide::kLaneCount;
  // The margin also staggers cache sets.
  static constexpr int kTileCapacity = kTileSize + Wide::kLaneCount + kLaneCount;
  // Where a functor with kCachesExp leaves its exponentials.
  static constexpr int kExpIndex = Op::kCachesExp ? Operands::get_first_output_index() : 0;

 public:
  static constexpr int kTileClassCount = kTileSize / kGroupSize;
  static constexpr int kMaxVectorCount = kWideVectorCount;
  static constexpr size_t kTileBufferBytes = Operands::kCount * kTileCapacity * sizeof(ComputeType);

  // The last tile includes a remainder that is shorter than a wide vector.
  static int64_t get_tile_count(int64_t class_count) {
    return kIsGrouped ? 1 : ceil_div(class_count - kStep + 1, kTileSize);
  }

  static int get_batch_size(const Op& op) {
    // Only one thread reads a batch's labels.
    if (is_interleaved(op.input) && kLabelCost * op.label_count < op.class_count)
      return op.input.class_stride;
    const int64_t max_element_count = Op::kHasMapPass && kHasReducePass<Op>
                                          ? kMaxTwoPassBatchBytes / sizeof(ComputeType)
                                          : kMaxOnePassBatchElementCount;
    int64_t batch_size = max_element_count / op.class_count;
    if (op.get_row_count() * op.class_count >= kMinParallelCost)
      batch_size = std::min(batch_size, op.get_row_count() / kMinParallelBatchCount);
    return std::clamp<int64_t>(batch_size & -kGroupSize, kGroupSize, Wide::kLaneCount);
  }

  // For the exponentials, unless the output can hold them.
  static int64_t get_cache_size(const Op& op) {
    if (!Op::kCachesExp || op.class_count > kMaxExpCacheClassCount ||
        is_used_in_place(op, *op.get_tile_operands().refs[kExpIndex], OperandKind::kOutput))
      return 0;
    return get_batch_size(op) * op.class_count;
  }

  InnerVectorized(const Op& op, const RowBatch<ComputeType>& batch, ComputeType* cache)
      : batch_(batch), class_count_(op.class_count), exp_cache_(cache) {
    op.get_tile_operands().for_each([&]<class Ref>(const Ref& operand) {
      constexpr int I = kOperandIndex<Op, Ref>;
      direct_data_[I] = nullptr;
      if (Ref::kKind == OperandKind::kPrefixMask || !operand.is_present()) return;
      offsets_[I] = batch.get_offset(operand, 0);
      row_strides_[I] = operand.row_strides[0];
      if (is_used_in_place(op, operand, Ref::kKind))
        direct_data_[I] = operand.template get_pointer<ComputeType>(offsets_[I]);
    });
  }

  // Whether the map pass finds the tiles as the reduce pass left them.
  bool is_cached() const { return Op::kCachesExp && (direct_data_[kExpIndex] || exp_cache_); }

  class Tile;

  // Calls f(tile, tile index).
  template <bool kIsMapPass, class F>
  TORCHEXT_INLINE void for_each_tile(int64_t begin, int64_t end, ComputeType* buffer, F f) const {
    const int row_count = batch_.get_size();
    if constexpr (kIsGrouped) {
      for (int row = 0; row < row_count; row += kGroupSize) {
        Tile tile(*this, row, std::min(kGroupSize, row_count - row), 0, class_count_, buffer);
        f(tile, 0);
      }
    } else {
      const int64_t last = get_tile_count(class_count_) - 1;
      const int64_t step = is_interleaved(batch_.get_params().input) ? 1 : end - begin;
      for (; begin < end; begin += step) {
        for (int row = 0; row < row_count; ++row) {
          for (int64_t t = begin; t < begin + step; ++t) {
            const int size = t == last ? class_count_ - t * kTileSize : kTileSize;
            Tile tile(*this, row, 1, t * kTileSize, size, buffer);
            f(tile, t);
          }
        }
      }
    }
  }

  // Operands of the compute type and stride 1 are used in place, and others are staged.
  class Tile {
   public:
    using ValueType = Wide;

    TORCHEXT_INLINE Tile(const InnerVectorized& schedule, int row, int row_count,
                         int64_t first_class, int size, ComputeType* buffer)
        : schedule_(schedule),
          row_(row),
          row_count_(row_count),
          first_class_(first_class),
          size_(size),
          buffer_(buffer) {
#pragma GCC unroll 8
      for (int i = 0; i < Operands::kCount; ++i)
        values_[i] = get_staged_values(i), prefetch_streams_[i] = {buffer, 0};
      if constexpr (Op::kCachesExp) values_[kExpIndex] = get_output_values(kExpIndex);
    }

    // Broadcasts each row's lane of the batch's per-row values over that row's parts.
    template <class WideFields, class Fields>
    TORCHEXT_INLINE WideFields load_rows(const Fields* vectors) const {
      const ComputeType* lanes = get_lanes(vectors);
      const auto load_field = [&](int field) __attribute__((always_inline)) {
        return Wide::generate(
            [&](int p) { return Vector(lanes[field * kLaneCount + p % kGroupSize]); });
      };
      return [&]<int... I>(std::integer_sequence<int, I...>) __attribute__((always_inline)) {
        return WideFields{load_field(I)...};
      }(std::make_integer_sequence<int, sizeof(Fields) / sizeof(Vector)>{});
    }

    // The inverse of load_rows.
    template <class Fields, class WideFields>
    TORCHEXT_INLINE void store_rows(Fields* vectors, const WideFields& fields) const {
      constexpr int kFieldCount = sizeof(Fields) / sizeof(Vector);
      const auto values = std::bit_cast<Array<Wide, kFieldCount>>(fields);
      ComputeType* lanes = get_lanes(vectors);
#pragma GCC unroll 16
      for (int field = 0; field < kFieldCount; ++field) {
        for (int p = 0; p < kGroupSize; ++p)
          lanes[field * kLaneCount + p] = values[field].parts[p].v[0];
      }
    }

    template <class Ref, int I = kOperandIndex<Op, Ref>>
    TORCHEXT_INLINE void load(const Ref& operand) {
      if constexpr (Ref::kKind == OperandKind::kPrefixMask) {
        ComputeType lengths[kWideVectorCount];
        schedule_.batch_.read_lengths_in_tile(operand, row_, row_count_, first_class_, size_,
                                              lengths, row_count_);
        const Wide length = Wide::generate([&](int p) { return Vector(lengths[get_row(p)]); });
        const Wide remainder = length - get_class_offsets();
        fill(operand, [&](int i) { return select(Wide(i) < remainder, Wide(1), Wide(0)); });
      } else if (schedule_.direct_data_[I]) {
        values_[I] = get_direct_values(I);
        prefetch_streams_[I] = {values_[I].data, sizeof(ComputeType)};
      } else {
        values_[I] = get_staged_values(I);
        for_each_span(
            operand, [&](StridedSpan span, ComputeType* staged) { gather(operand, span, staged); });
        // Staged logits that are worth prefetching have 16 bits.
        prefetch_streams_[I] = {operand.template get_pointer<Half>(get_offset(operand)),
                                sizeof(Half)};
      }
    }

    template <class Ref, int I = kOperandIndex<Op, Ref>>
    TORCHEXT_INLINE void store(const Ref& output) {
      if (!output.is_present() || schedule_.direct_data_[I]) return;
      for_each_span(output,
                    [&](StridedSpan span, ComputeType* staged) { scatter(output, span, staged); });
    }

    template <class Ref, class F, class... Sources>
    TORCHEXT_INLINE void set(const Ref& operand, F f, const Sources&...) {
      fill(operand, make_reader<Sources...>(f));
    }

    template <class Ref, class F, class... Sources>
    TORCHEXT_INLINE Wide set_and_sum(const Ref& output, F f, const Sources&...) {
      const auto read = make_reader<Sources...>(f);
      return sum_terms(read, make_writer(output));
    }

    // Neither output may be a source, so the last vector can overlap the one before.
    template <class First, class Second, class F, class... Sources>
    TORCHEXT_INLINE void set_pair(const First& first, const Second& second, F f,
                                  const Sources&...) {
      const auto read = make_reader<Sources...>(f);
      const auto write_first = make_writer(first);
      const auto write_second = make_writer(second);
      for (int64_t next = 0; next < size_; next += kStep) {
        const int64_t i = std::min(next, size_ - kStep);
        const Array<Wide, 2> pair = read(i);
        write_first(i, pair[0]), write_second(i, pair[1]);
      }
    }

    template <class F, class... Sources>
    TORCHEXT_INLINE auto sum(F f, const Sources&...) {
      return sum_terms(make_reader<Sources...>(f), kDiscard);
    }

    // The vectors with a label are read from patched copies. Selecting their addresses takes no
    // vector instruction.
    template <class F, class Ref>
    TORCHEXT_INLINE auto sum_without_label(F f, const Ref&) {
      const Parts parts = get_parts(values_[kOperandIndex<Op, Ref>]);
      const bool separates_label = schedule_.batch_.get_params().separates_label;
      const int64_t last_step = (size_ - 1) & -kStep;
      int64_t positions[kGroupSize];  // Of each row's patched vector.
      ComputeType offsets[kGroupSize];
      for (int row = 0; row < kGroupSize; ++row) {
        const uint64_t label =
            schedule_.batch_.get_label_class_index(row_ + get_row(row)) - first_class_;
        const bool has_label = separates_label & (label < uint64_t(size_));
        positions[row] = label < uint64_t(last_step) ? label & -kStep : size_ - kStep;
        offsets[row] = has_label ? int(label - positions[row]) : -1;
      }
      alignas(Wide) ComputeType patches[Wide::kLaneCount];
      for (int p = 0; p < kWideVectorCount; ++p) {
        const auto is_label = get_class_offsets().parts[p] == Vector(offsets[p % kGroupSize]);
        const Vector x = Vector::load(parts.starts[p] + positions[p % kGroupSize]);
        select(is_label, Vector(kNeutralValue<Ref>), x).store(patches + p * kLaneCount);
      }
      const auto [start, element_size] = prefetch_streams_[kOperandIndex<Op, Ref>];
      const auto read = [&, prefetch_class = make_prefetcher(start, element_size)](
                            int64_t i) __attribute__((always_inline)) {
        if constexpr (Ref::kKind == OperandKind::kInput) prefetch_class(i);
        return f(Wide::generate([&](int p) {
          // The parts of one row are consecutive, so they share one selection.
          const int row = p % kGroupSize;
          return Vector::load(select_address(i == positions[row], patches + row * kLaneCount,
                                             parts.starts[row] + i) +
                              get_first_class(p));
        }));
      };
      return sum_terms(read, kDiscard);
    }

    template <class Ref>
    TORCHEXT_INLINE Wide max(const Ref&) {
      const Parts parts = get_parts(values_[kOperandIndex<Op, Ref>]);
      Wide tile_max = parts.load(size_ - kStep);
      for (int64_t i = 0; i < size_ - kStep; i += kStep)
        tile_max = maximum(tile_max, parts.load(i));
      return reduce_rows(tile_max, kMaximum);
    }

    template <class Ref>
    TORCHEXT_INLINE Wide find_negated_argmax(const Ref&, const Wide& tile_max) const {
      ComputeType results[kWideVectorCount];
      for (int row = 0; row < row_count_; ++row) {
        const int64_t index =
            find_first(values_[kOperandIndex<Op, Ref>].get_row(row), size_, tile_max.parts[row]);
        results[row] = index < size_ ? -(first_class_ + index) : Limits<Vector>::lowest();
      }
      return Wide::generate([&](int p) { return Vector(results[get_row(p)]); });
    }

    template <class Ref>
    TORCHEXT_INLINE void add_at_label(const Ref&, const Wide& first, const Wide& second) {
#pragma GCC unroll 4
      for (int row = 0; row < kWideVectorCount; ++row) {
        if (row == row_count_) break;
        const uint64_t index = schedule_.batch_.get_label_class_index(row_ + row) - first_class_;
        if (index >= uint64_t(size_)) continue;
        ComputeType& value = values_[kOperandIndex<Op, Ref>].get_row(row)[index];
        value = (value + first.parts[row].v[0]) + second.parts[row].v[0];
      }
    }

    template <class Ref>
    TORCHEXT_INLINE void add_at_labels(const Ref&, const TensorRef& amounts, const Wide& factor,
                                       const SortedLabels&) {
      for (int row = 0; row < row_count_; ++row) {
        ComputeType* values = values_[kOperandIndex<Op, Ref>].get_row(row);
        const ComputeType row_factor = factor.parts[row].v[0];
        if (const ComputeType* sums = schedule_.batch_.get_amount_sums(row_ + row, first_class_)) {
          for (int64_t c = 0; c < size_; ++c) values[c] += sums[c] * row_factor;
        } else {
          schedule_.batch_.add_at_labels(row_ + row, first_class_, size_, amounts, row_factor,
                                         values, 1);
        }
      }
    }

   private:
    struct Values {
      ComputeType* data;
      int64_t row_stride;

      TORCHEXT_INLINE ComputeType* get_row(int row) const { return data + row * row_stride; }
    };

    // Where each part of an operand's first wide vector starts.
    struct Parts {
      ComputeType* starts[kWideVectorCount];

      TORCHEXT_INLINE Wide load(int64_t i) const {
        return Wide::generate([&](int p) { return Vector::load(starts[p] + i); });
      }

      // In reverse, so that a row overwrites its repetitions.
      TORCHEXT_INLINE void store(int64_t i, const Wide& x) const {
        for (int p = kWideVectorCount - 1; p >= 0; --p) x.parts[p].store(starts[p] + i);
      }
    };

    // An incomplete group repeats its last row's classes, with the per-row values of padding.
    TORCHEXT_INLINE int get_row(int part) const { return std::min(part, row_count_ - 1); }

    TORCHEXT_INLINE int get_first_class(int part) const { return part * kLaneCount & (kStep - 1); }

    // Of each lane of the first wide vector.
    TORCHEXT_INLINE Wide get_class_offsets() const {
      return Wide::generate([&](int p) { return Vector::iota() + Vector(get_first_class(p)); });
    }

    TORCHEXT_INLINE Parts get_parts(Values values) const {
      Parts parts;
      for (int p = 0; p < kWideVectorCount; ++p)
        parts.starts[p] = values.get_row(get_row(p)) + get_first_class(p);
      return parts;
    }

    // The first field's lane of the tile's first row.
    template <class Fields>
    TORCHEXT_INLINE auto* get_lanes(Fields* vectors) const {
      using Lane = std::conditional_t<std::is_const_v<Fields>, const ComputeType, ComputeType>;
      const unsigned row = row_;
      return reinterpret_cast<Lane*>(vectors + row / kLaneCount) + row % kLaneCount;
    }

    TORCHEXT_INLINE Values get_staged_values(int i) const {
      return {buffer_ + i * kTileCapacity, size_};
    }

    TORCHEXT_INLINE Values get_direct_values(int i) const {
      const int64_t row_stride = schedule_.row_strides_[i];
      return {schedule_.direct_data_[i] + row_ * row_stride + first_class_, row_stride};
    }

    TORCHEXT_INLINE Values get_output_values(int i) const {
      if (schedule_.direct_data_[i]) return get_direct_values(i);
      if (Op::kCachesExp && schedule_.exp_cache_)
        return {schedule_.exp_cache_ + row_ * schedule_.class_count_ + first_class_, size_};
      return get_staged_values(i);
    }

    template <class Ref, int I = kOperandIndex<Op, Ref>>
    TORCHEXT_INLINE int64_t get_offset(const Ref& operand) const {
      return schedule_.offsets_[I] + row_ * schedule_.row_strides_[I] +
             first_class_ * operand.class_stride;
    }

    // Calls f(span of the operand, its staged values) for each row, or once for adjacent rows.
    template <class Ref, class F, int I = kOperandIndex<Op, Ref>>
    TORCHEXT_INLINE void for_each_span(const Ref& operand, F f) const {
      const int64_t row_stride = schedule_.row_strides_[I];
      const int span_row_count = row_stride == size_ * operand.class_stride ? row_count_ : 1;
      for (int row = 0; row < row_count_; row += span_row_count) {
        f({get_offset(operand) + row * row_stride, operand.class_stride, span_row_count * size_},
          values_[I].get_row(row));
      }
    }

    // Overlaps the next tiles' memory latency with this tile's arithmetic. Grouped rows are taken
    // to be one range.
    TORCHEXT_INLINE auto make_prefetcher(const void* start, int64_t element_size) const {
      return [start, class_bytes = element_size * row_count_](int64_t i)
                 __attribute__((always_inline)) {
                   prefetch_vector<Wide>(start, i * class_bytes + kPrefetchDistanceBytes);
                 };
    }

    template <class Ref, int I = kOperandIndex<Op, Ref>>
    TORCHEXT_INLINE auto make_loader() const {
      const auto [start, element_size] = prefetch_streams_[I];
      return [parts = get_parts(values_[I]), prefetch_class = make_prefetcher(start, element_size)](
                 int64_t i) __attribute__((always_inline)) {
        if constexpr (Ref::kKind == OperandKind::kInput) prefetch_class(i);
        return parts.load(i);
      };
    }

    template <class... Sources, class F>
    TORCHEXT_INLINE auto make_reader(const F& f) const {
      return [&f, ... load = make_loader<Sources>()](int64_t i)
                 __attribute__((always_inline)) { return f(load(i)...); };
    }

    // Call this after make_reader, since it moves a source that is also the destination.
    template <class Ref, int I = kOperandIndex<Op, Ref>>
    TORCHEXT_INLINE auto make_writer(const Ref&) {
      constexpr bool kIsOutput = Ref::kKind == OperandKind::kOutput;
      values_[I] = kIsOutput ? get_output_values(I) : get_staged_values(I);
      return [parts = get_parts(values_[I]),
              prefetch_class = make_prefetcher(values_[I].data, sizeof(ComputeType))](
                 int64_t i, const Wide& x) __attribute__((always_inline)) {
        if constexpr (kIsOutput) prefetch_class(i);
        parts.store(i, x);
      };
    }

    // The last vector overlaps the one before instead of passing the end. It is computed first,
    // because the others may overwrite what it reads.
    template <class Ref, class Read>
    TORCHEXT_INLINE void fill(const Ref& operand, const Read& read) {
      const auto write = make_writer(operand);
      const Wide last = read(size_ - kStep);
      for (int64_t i = 0; i < size_ - kStep; i += kStep) write(i, read(i));
      write(size_ - kStep, last);
    }

    // The last vector is as in `fill`.
    template <class Read, class Write>
    TORCHEXT_INLINE auto sum_terms(const Read& read, const Write& write) const {
      const auto last = read(size_ - kStep);
      const int64_t term_count = uint64_t(size_ - 1) / kStep;
      const auto sums = sum_in_blocks(term_count, [&](int64_t k) __attribute__((always_inline)) {
        const auto term = read(k * kStep);
        write(k * kStep, term);
        return term;
      });
      write(size_ - kStep, last);
      const auto is_new = get_class_offsets() >= Wide(int(-size_ & (kStep - 1)));
      const auto finish = [&](const Wide& sum, const Wide& term) __attribute__((always_inline)) {
        return reduce_rows(sum + select(is_new, term, Wide(0)), kAdd);
      };
      return apply_elementwise(finish, sums, last);
    }

    // Combines the lanes of each row, and leaves the result in all of them.
    template <class Combine>
    TORCHEXT_INLINE Wide reduce_rows(const Wide& x, Combine combine) const {
      if constexpr (kIsGrouped)
        return Wide::generate([&](int p) { return horizontal_reduce(x.parts[p], combine); });
      const Vector result = horizontal_reduce(combine_parts(x, combine), combine);
      return Wide::generate([&](int) { return result; });
    }

    const InnerVectorized& schedule_;
    int row_, row_count_;
    int64_t first_class_, size_;
    ComputeType* buffer_;
    Values values_[Operands::kCount];
    struct {
      const void* start;
      int64_t element_size;
    } prefetch_streams_[Operands::kCount];
  };

 private:
  // A branch would be mispredicted, so the compiler must not see a rare condition.
  TORCHEXT_INLINE static const ComputeType* select_address(bool condition,
                                                           const ComputeType* if_true,
                                                           const ComputeType* if_false) {
    return __builtin_expect_with_probability(condition, true, 0.5) ? if_true : if_false;
  }

  // Returns `size` if no value equals `target`.
  static int64_t find_first(const ComputeType* values, int64_t size, Vector target) {
    for (int64_t next = 0; next < size; next += kLaneCount) {
      const int64_t i = std::min(next, size - kLaneCount);
      if (const unsigned lanes = (Vector::load(values + i) == target).bits())
        return i + std::countr_zero(lanes);
    }
    return size;
  }

  // Rows that share cache lines take each tile in turn.
  static bool is_interleaved(const TensorRef& input) {
    return input.row_strides[0] == 1 && input.class_stride > 1;
  }

  static bool is_used_in_place(const Op& op, const TensorRef& operand, OperandKind kind) {
    return operand.is_present() && operand.dtype == kDtypeOf<ComputeType> &&
           operand.class_stride == 1 &&
           (kind != OperandKind::kOutput || !aliases_input(op, operand));
  }

  const RowBatch<ComputeType>& batch_;
  int64_t class_count_;
  int64_t offsets_[Operands::kCount] = {}, row_strides_[Operands::kCount] = {};
  ComputeType* direct_data_[Operands::kCount];
  ComputeType* exp_cache_;
};

}  // namespace torchext
