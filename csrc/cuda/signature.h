// Kernels for the most common calls, in which tests of dtypes, strides and absent tensors are constant.
//
// In a general kernel those tests are more instructions than the maths, which limits the operations that move
// few bytes per pixel. A signature gives the same code a copy of the call with constants in it.
#pragma once

#include "real.h"
// The operations need `Real` first.
#include "../ops/depth_loss.h"
#include "../ops/fuse.h"
#include "../ops/meta_loss.h"
#include "../ops/nll.h"
#include "../ops/sharpening.h"

namespace sigmadepth {

struct AnySignature {
  INLINE static const Call& apply(const Call& call) { return call; }
};

// A call without a mask. `kInputs` has a bit for each present input, `kResized` for each resized one (the
// first few), and `kOutputs` for each output that may be present. If any is resized, the others are dense
// float32, and the resized ones have one size.
template <class Op, unsigned kInputs, unsigned kResized, unsigned kOutputs, int kMemberCount = 1>
struct Signature {
  static constexpr int kCapacity = Op::kInputLayout.stacks ? kMemberCount : 0;
  static constexpr int kResizedCount = (kResized & 1) + (kResized >> 1 & 1) + (kResized >> 2 & 1);
  static constexpr bool kHasTarget = Op::kSumCount > 0 || Op::kHasMoments || Op::kResizedOutputCount > 0;

  // Calls `body(view, can_be_present, is_required, is_resized)` for each tensor of pixels.
  template <class AnyCall, class Body>
  INLINE static void for_each_view(AnyCall& call, Body body) {
    body(call.target, kHasTarget, kHasTarget, false);
    body(call.mask, false, false, false);
#pragma unroll
    for (int i = 0; i < Op::kInputLayout.stacks + Op::kInputLayout.maps; ++i)
      body(call.in[i], kInputs >> i & 1, kInputs >> i & 1, kResized >> i & 1);
#pragma unroll
    for (int i = 0; i < Op::kOutputLayout.stacks + Op::kOutputLayout.maps; ++i)
      body(call.out[i], kOutputs >> i & 1, false, i < Op::kResizedOutputCount && kResized >> i & 1);
  }

  INLINE static bool matches(const Call& call) {
    bool is_match = call.member_count == kMemberCount;
    for_each_view(call, [&](const View& view, bool can_be_present, bool is_required, bool is_resized) {
      const bool is_dense = view.dtype == Dtype::kFloat32 && view.pixel_stride == sizeof(float);
      if (!view.data) is_match &= !is_required;
      else
        is_match &=
            can_be_present && view.is_resized() == is_resized && (!kResized || is_resized || is_dense);
      if (view.data && is_resized)
        is_match &= view.height == call.in[0].height && view.width == call.in[0].width;
    });
    return is_match;
  }

  INLINE static Call apply(Call call) {
    call.member_count = kMemberCount;
    for_each_view(call, [&](View& view, bool can_be_present, bool is_required, bool is_resized) {
#ifdef __CUDA_ARCH__
      __builtin_assume(!is_required || view.data);
#endif
      if (!can_be_present) view = {};
      view.height = call.in[0].height;
      view.width = is_resized ? call.in[0].width : 0;
      if (kResized && !is_resized) {
        view.dtype = Dtype::kFloat32;
        view.pixel_stride = sizeof(float);
      }
    });
    return call;
  }
};

template <class... Signatures>
struct SignatureList {};

// The signatures of an operation's calls without and with resizing.
template <class Op>
struct CommonCalls {
  using Unresized = SignatureList<>;
  using Resized = SignatureList<>;
};

template <class Op, unsigned kInputs, unsigned kResized, unsigned kOutputs, int... kMemberCounts>
struct ResizedCalls : CommonCalls<void> {
  using Resized = SignatureList<Signature<Op, kInputs, kResized, kOutputs, kMemberCounts>...>;
};

template <>
struct CommonCalls<Nll> : CommonCalls<void> {
  using Unresized = SignatureList<Signature<Nll, 0b11, 0, 0b11>>;
};
template <>
struct CommonCalls<Silog> : CommonCalls<void> {
  using Unresized = SignatureList<Signature<Silog, 0b1, 0, 0>>;
};
template <>
struct CommonCalls<DepthLoss> : ResizedCalls<DepthLoss, 0b11, 0b11, 0, 1> {};
template <>
struct CommonCalls<DepthLossBackward> : ResizedCalls<DepthLossBackward, 0b11, 0b11, 0b11, 1> {};
template <>
struct CommonCalls<BlendEdges> : ResizedCalls<BlendEdges, 0b1, 0b1, 0b1, kEdgeMapCount> {};
template <>
struct CommonCalls<Fuse> : ResizedCalls<Fuse, 0b111, 0b111, 0b1111, 2, 3, 4, 5, 6> {};
// Coarse logits, and only their gradient.
template <>
struct CommonCalls<MetaLoss> : ResizedCalls<MetaLoss, 0b111, 0b1, 0b1, 2, 3, 4, 5, 6> {};

}  // namespace sigmadepth
