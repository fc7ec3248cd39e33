// Presents a tile of pixels to an operation as dense float32 rows, one for each tensor and member.
//
// A row aliases the tensor's memory if that is dense float32, and otherwise a converted or resized copy. So
// an operation has no stride, size or tail in its loop. Operations without stacks do so little arithmetic
// that a copy would slow them, so their rows may also alias dense bfloat16.
#pragma once

#include <optional>
#include <vector>

#include "resize.h"
// The operations need `Real` first.
#include "../ops/op.h"

namespace sigmadepth {

constexpr int kTilePixels = 512;

template <class Op>
constexpr bool kSupportsBfloat16Rows =
    kVectorBytes > 16 && Op::kInputLayout.stacks == 0 && Op::kSumCount <= 8 && Op::kHistogramCount == 0;

struct RowPointers {
  // The rows of the target, the weights, the inputs and the outputs, which each have a slot for every member.
  float* const* slots;
  uint32_t bfloat16_slots;  // a bit for each slot
  int member_count;
};

template <class Op, bool kHasBfloat16Rows, bool kHasWeights>
struct VectorPixel : RowPointers {
  static constexpr int kCachedMemberCount = 16;
  // With few rows, a larger prefetch distance is needed to saturate memory bandwidth.
  static constexpr int kPrefetchPixels = Op::kInputLayout.stacks ? 128 : 768;
  static constexpr int kFirstOutput = 2 + Op::kInputLayout.stacks + Op::kInputLayout.maps;
  int64_t index;

  INLINE int get_slot(int tensor, int member) const {
    return Op::kInputLayout.stacks == 0
               ? tensor
               : tensor * (Op::kFixedMemberCount ? Op::kFixedMemberCount : member_count) + member;
  }

  // Calls `access(address)` for the pixel in a row. An ensemble has more rows than the hardware's prefetcher
  // has streams.
  template <class Access>
  INLINE auto access_row(int slot, Access access) const {
    if constexpr (kHasBfloat16Rows) {
      if (bfloat16_slots >> slot & 1) {
        uint16_t* address = reinterpret_cast<uint16_t*>(slots[slot]) + index;
        __builtin_prefetch(address + 2 * kPrefetchPixels);
        return access(address);
      }
    }
    float* address = slots[slot] + index;
    for (int line = 0; line < kLanes; line += 16) __builtin_prefetch(address + kPrefetchPixels + line);
    return access(address);
  }

  INLINE Real load_row(int slot) const {
    return access_row(slot, [](auto* address) { return load_lanes(address); });
  }

  INLINE Real target() const { return load_row(0); }
  INLINE Real weight() const { return kHasWeights ? load_lanes(slots[get_slot(1, 0)] + index) : splat(1); }
  INLINE Real load(int input, int member = 0) const { return load_row(get_slot(2 + input, member)); }

  INLINE void store(int output, Real value, int member = 0) const {
    access_row(get_slot(kFirstOutput + output, member), [&](auto* address) { store_lanes(address, value); });
  }

  template <class GetValue>
  INLINE void store_stack(int output, GetValue get_value) const {
    for_each_member([&](int k) { store(output, get_value(k), k); });
  }

  template <class Body>
  INLINE void for_each_member(Body body) const {
    int k = 0;
    do body(k);
    while (++k < member_count);
  }
};

class Tile {
  // Pads the tail, and is not a power of two, which avoids cache set conflicts.
  static constexpr int kRowFloats = kTilePixels + 48;

  // One member of one tensor.
  struct Row {
    const View* view;
    int tensor, member, slot;
    bool is_dense, is_channels_last, is_resized;
  };

  const Call& call_;
  const int member_count_;
  std::vector<Row> rows_;  // the target, the mask, the inputs, and then the outputs
  std::vector<float*> slots_;
  std::vector<float> copies_, interleaved_;
  std::optional<ResizedInput> resized_inputs_[3];
  std::optional<ResizedGradient> resized_gradients_[3];
  int input_row_count_;
  uint32_t bfloat16_slots_ = 0;
  float unit_weights_[kTilePixels + kLanes];
  int64_t image_, start_;
  int count_;

  void add_rows(const View* views, Layout layout, bool supports_bfloat16) {
    for (int tensor = 0; tensor < layout.stacks + layout.maps; ++tensor) {
      const View& view = views[tensor];
      const bool is_resized = view.is_resized();
      const bool is_bfloat16 = supports_bfloat16 && view.dtype == Dtype::kBfloat16;
      const int64_t size = view.dtype == Dtype::kFloat32 ? 4 : 2;
      const bool is_dense =
          !is_resized && (view.dtype == Dtype::kFloat32 || is_bfloat16) && view.pixel_stride == size;
      if (is_dense && is_bfloat16) bfloat16_slots_ |= 1 << slots_.size();
      const bool is_channels_last =
          tensor < layout.stacks && view.member_stride == size && view.pixel_stride == member_count_ * size;
      if (is_channels_last && view.dtype != Dtype::kFloat32) interleaved_.resize(kTilePixels * member_count_);
      for (int k = 0; view.data && k < (tensor < layout.stacks ? member_count_ : 1); ++k) {
        rows_.push_back({&view, tensor, k, int(slots_.size()) + k, is_dense, is_channels_last, is_resized});
      }
      slots_.resize(slots_.size() + member_count_);
    }
  }

  bool is_in_place(const Row& row) const { return row.is_dense && count_ % kLanes == 0; }
  char* address(const Row& row) const { return row.view->get_address(image_, row.member, start_); }

  bool needs_transpose(const Row& row) const {
    return row.is_channels_last && member_count_ >= 4 && count_ >= 4;
  }

  // The members of a resized or channels-last tensor are all copied along with its first.
  void read(const Row& row, float* copy) {
    const View& view = *row.view;
    if (!row.is_resized && !needs_transpose(row))
      return read_run(view.dtype, address(row), view.pixel_stride, copy, count_);
    if (row.member > 0) return;
    if (row.is_resized) return resized_inputs_[row.tensor]->read(image_, start_, count_, copy, kRowFloats);
    const bool is_half = view.dtype != Dtype::kFloat32;
    float* interleaved = is_half ? interleaved_.data() : reinterpret_cast<float*>(address(row));
    if (is_half) read_run(view.dtype, address(row), view.member_stride, interleaved, count_ * member_count_);
    transpose<false>(interleaved, copy, kRowFloats, count_, member_count_);
  }

  void write(const Row& row, float* copy) {
    const View& view = *row.view;
    if (!row.is_resized && !needs_transpose(row))
      return write_run(view.dtype, copy, address(row), view.pixel_stride, count_);
    if (row.member > 0) return;
    if (row.is_resized) return resized_gradients_[row.tensor]->add(image_, start_, count_, copy, kRowFloats);
    const bool is_half = view.dtype != Dtype::kFloat32;
    float* interleaved = is_half ? interleaved_.data() : reinterpret_cast<float*>(address(row));
    transpose<true>(interleaved, copy, kRowFloats, count_, member_count_);
    if (is_half) write_run(view.dtype, interleaved, address(row), view.member_stride, count_ * member_count_);
  }

 public:
  template <class Op>
  Tile(const Call& call, const GradientSums<Op>& sums) : call_(call), member_count_(call.member_count) {
    for (int i = 0; i < Op::kResizedInputCount; ++i) {
      if (call.in[i].is_resized()) resized_inputs_[i].emplace(call.in[i], call);
    }
    for (int i = 0; i < Op::kResizedOutputCount; ++i) {
      if (call.out[i].is_resized()) resized_gradients_[i].emplace(call.out[i], call, sums.outputs[i]);
    }
    add_rows(&call.target, {0, 1}, kSupportsBfloat16Rows<Op>);
    add_rows(&call.mask, {0, 1}, false);
    add_rows(call.in, Op::kInputLayout, kSupportsBfloat16Rows<Op>);
    input_row_count_ = rows_.size();
    add_rows(call.out, Op::kOutputLayout, kSupportsBfloat16Rows<Op>);
    copies_.resize(rows_.size() * kRowFloats);
    std::fill_n(unit_weights_, kTilePixels, 1.f);
    std::fill_n(unit_weights_ + kTilePixels, kLanes, 0.f);
  }

  // Lanes past `count` read 0, which is an invalid target and weight.
  RowPointers load(int64_t image, int64_t start, int count) {
    image_ = image;
    start_ = start;
    count_ = count;
    for (int i = 0; i < int(rows_.size()); ++i) {
      const Row& row = rows_[i];
      float* copy = &copies_[i * kRowFloats];
      slots_[row.slot] = is_in_place(row) ? reinterpret_cast<float*>(address(row)) : copy;
      if (is_in_place(row) || i >= input_row_count_) continue;
      read(row, copy);
      memset(copy + count, 0, kLanes * sizeof(float));
    }
    if (!call_.mask.data) slots_[member_count_] = unit_weights_ + kTilePixels - count;
    return {slots_.data(), count % kLanes == 0 ? bfloat16_slots_ : 0, member_count_};
  }

  void store() {
    for (int i = input_row_count_; i < int(rows_.size()); ++i) {
      const Row& row = rows_[i];
      if (!is_in_place(row)) write(row, slots_[row.slot]);
    }
  }
};

}  // namespace sigmadepth
