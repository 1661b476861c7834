// A functor's tile on a GPU: the few classes that one thread has in registers at a time. Its
// sums and maxima are the thread's own, and the kernel merges them.
//
// An Access says which classes those are, and moves them:
//   kPackCount packs of kPackSize adjacent classes, each pack in bounds or not as a whole
//   is_valid(pack_index), get_class_index(pack_index), spans(class_index), find_item(class_index)
//   load(operand, values), load_mask(operand, values), store(operand, values)
#pragma once

#include "core/sorted_labels.h"
#include "cuda/row/row_accessor.h"

namespace torchext {

// With kHasRowMax, `maxima` are the row's. Otherwise they are those of the thread's earlier tiles.
template <class Op, class ComputeType, class Access, bool kHasRowMax>
class Tile {
  static constexpr int kPackSize = Access::kPackSize;
  static constexpr int kItemCount = kPackSize * Access::kPackCount;
  static constexpr bool kHasPackedMax = requires(Access access) { access.load_max(InputRef{}); };

 public:
  using ValueType = ComputeType;

  TORCHEXT_INLINE Tile(const RowAccessor<ComputeType>& accessor, const Access& access,
                       const Array<ComputeType, Op::kMaxCount>& maxima)
      : accessor_(accessor), access_(access), maxima_(maxima) {}

  template <class Ref>
  TORCHEXT_INLINE void load(const Ref& operand) {
    auto& values = values_[kOperandIndex<Op, Ref>];
    if constexpr (Ref::kKind == OperandKind::kMask) {
      access_.load_mask(operand, values);
    } else if constexpr (Ref::kKind == OperandKind::kPrefixMask) {
      const auto length =
          typename Access::Index(accessor_.get_params().read_length(operand, accessor_.get_row()));
      TORCHEXT_UNROLL
      for (int i = 0; i < kItemCount; ++i)
        values[i] = i % kPackSize < length - access_.get_class_index(i / kPackSize) ? 1 : 0;
    } else {
      access_.load(operand, values);
      if constexpr (kHasPackedMax && std::is_same_v<Ref, InputRef>)
        loaded_max_ = access_.load_max(operand), is_input_unchanged_ = true;
    }
  }

  template <class Ref>
  TORCHEXT_INLINE void store(const Ref& output) const {
    if (output.is_present()) access_.store(output, values_[kOperandIndex<Op, Ref>]);
  }

  template <class Ref, class F, class... Sources>
  TORCHEXT_INLINE void set(const Ref&, F f, const Sources&...) {
    is_input_unchanged_ &= !std::is_same_v<Ref, InputRef>;
    TORCHEXT_UNROLL
    for (int i = 0; i < kItemCount; ++i)
      values_[kOperandIndex<Op, Ref>][i] = f(get_item<Sources>(i)...);
  }

  template <class First, class Second, class F, class... Sources>
  TORCHEXT_INLINE void set_pair(const First&, const Second&, F f, const Sources&...) {
    TORCHEXT_UNROLL
    for (int i = 0; i < kItemCount; ++i) {
      const Array<ComputeType, 2> pair = f(get_item<Sources>(i)...);
      values_[kOperandIndex<Op, First>][i] = pair[0],
                                values_[kOperandIndex<Op, Second>][i] = pair[1];
    }
  }

  template <class Ref, class F, class... Sources>
  TORCHEXT_INLINE ComputeType set_and_sum(const Ref& output, F f, const Sources&... sources) {
    set(output, f, sources...);
    return sum([](ComputeType x) { return x; }, output);
  }

  template <class F, class... Sources>
  TORCHEXT_INLINE auto sum(F f, const Sources&...) const {
    return sum_items([&](int i) { return f(get_item<Sources>(i)...); });
  }

  template <class F, class Ref>
  TORCHEXT_INLINE auto sum_without_label(F f, const Ref&) const {
    const int64_t label = accessor_.get_separated_class_index();
    if (!spans(label)) return sum_items([&](int i) { return f(get_item<Ref>(i)); });
    const int item = find_item(label);
    return sum_items(
        [&](int i) { return f(i == item ? ComputeType(kNeutralValue<Ref>) : get_item<Ref>(i)); });
  }

  // Never below the maximum so far, so the tile's sums need no rescaling.
  template <class Ref>
  TORCHEXT_INLINE ComputeType max(const Ref&) const {
    const ComputeType previous = maxima_[std::is_same_v<Ref, InputRef> ? 0 : Op::kMaxCount - 1];
    if constexpr (kHasRowMax) return previous;
    if (std::is_same_v<Ref, InputRef> && is_input_unchanged_) return maximum(previous, loaded_max_);
    const auto take_max = [](ComputeType a, ComputeType b) { return maximum(a, b); };
    return maximum(previous, reduce_pairwise<0, kItemCount>([&](int i) { return get_item<Ref>(i); },
                                                            take_max, previous));
  }

  // Includes the earlier tiles, as `max` does.
  template <class Ref>
  TORCHEXT_INLINE ComputeType find_negated_argmax(const Ref&, ComputeType tile_max) const {
    ComputeType first = Limits<ComputeType>::max();
    TORCHEXT_UNROLL
    for (int i = kItemCount - 1; i >= 0; --i) {
      if (access_.is_valid(i / kPackSize) && get_item<Ref>(i) == tile_max)
        first = ComputeType(access_.get_class_index(i / kPackSize)) + ComputeType(i % kPackSize);
    }
    return tile_max == maxima_[0] ? maximum(maxima_[1], -first) : -first;
  }

  template <class Ref>
  TORCHEXT_INLINE void add_at_label(const Ref&, ComputeType first, ComputeType second) {
    if (!spans(accessor_.get_label_class_index())) return;
    const int item = find_item(accessor_.get_label_class_index());
    if (item >= 0) add_to_item<Ref>(item, first), add_to_item<Ref>(item, second);
  }

  template <class Ref>
  TORCHEXT_INLINE void add_at_labels(const Ref&, const TensorRef& amounts, ComputeType factor,
                                     const SortedLabels& sorted_labels) {
    const int64_t end = int64_t{access_.get_class_index(Access::kPackCount - 1)} + kPackSize;
    sorted_labels.for_each_candidate(
        accessor_.get_params(), accessor_.get_row(), access_.get_class_index(0), end,
        [&](int64_t k) {
          const RowAccessor<ComputeType> label = accessor_.select_label(k);
          if (!spans(label.get_label_class_index())) return;
          const int item = find_item(label.get_label_class_index());
          if (item >= 0) add_to_item<Ref>(item, multiply_or_zero(label.load(amounts), factor));
        });
  }

 private:
  template <class Ref>
  TORCHEXT_INLINE ComputeType get_item(int i) const {
    return values_[kOperandIndex<Op, Ref>][i];
  }

  template <class F>
  TORCHEXT_INLINE auto sum_items(F get_term) const {
    return reduce_pairwise<0, kItemCount>(
        get_term, [](ComputeType a, ComputeType b) { return a + b; }, ComputeType(0));
  }

  // Items that are out of bounds hold arbitrary values, and are excluded a pack at a time. A tile's
  // first pack is always in bounds.
  template <int kBegin, int kCount, class F, class Combine>
  TORCHEXT_INLINE auto reduce_pairwise(F get_term, Combine combine, ComputeType identity) const {
    auto result = [&] {
      if constexpr (kCount == 1) {
        return get_term(kBegin);
      } else {
        return apply_elementwise(
            combine, reduce_pairwise<kBegin, kCount / 2>(get_term, combine, identity),
            reduce_pairwise<kBegin + kCount / 2, kCount / 2>(get_term, combine, identity));
      }
    }();
    if constexpr (kCount == kPackSize && kBegin > 0) {
      const bool is_valid = access_.is_valid(kBegin / kPackSize);
      result = apply_elementwise([&](ComputeType x) { return is_valid ? x : identity; }, result);
    }
    return result;
  }

  TORCHEXT_INLINE bool spans(int64_t class_index) const {
    return access_.spans(typename Access::Index(class_index));
  }

  // -1 if the tile does not have this class. Call it in a branch on `spans`, which the compiler
  // then cannot replace by selections that every tile would execute.
  TORCHEXT_INLINE int find_item(int64_t class_index) const {
    return access_.find_item(typename Access::Index(prevent_hoisting(class_index)));
  }

  template <class Ref>
  TORCHEXT_INLINE void add_to_item(int item, ComputeType amount) {
    ComputeType(&values)[kItemCount] = values_[kOperandIndex<Op, Ref>];
    // Indexing by `item` would move the array out of registers.
    TORCHEXT_UNROLL
    for (int i = 0; i < kItemCount; ++i) values[i] = i == item ? values[i] + amount : values[i];
  }

  const RowAccessor<ComputeType>& accessor_;
  const Access& access_;
  Array<ComputeType, Op::kMaxCount> maxima_;
  ComputeType values_[OperandsOf<Op>::kCount][kItemCount];
  ComputeType loaded_max_ = 0;
  bool is_input_unchanged_ = false;  // The compiler resolves this.
};

}  // namespace torchext
