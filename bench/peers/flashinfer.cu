// C entry points for three kernels in FlashInfer's wheel. Their files need headers that the wheel lacks, or take
// minutes to build, so flashinfer_cuda.py puts just the parts needed at the dollar signs.
#include <cuda_runtime.h>
#include <cutlass/array.h>
#include <cutlass/numeric_conversion.h>
#include <cutlass/numeric_types.h>
#include <flashinfer/exception.h>

#include <algorithm>
#include <cub/cub.cuh>
#include <cuda/functional>
#include <iostream>

namespace batchedGemm::trtllm::gen {
enum class Dtype { Fp16, Bfloat16, Fp32, E4m3 };
inline int dtypeGetNumBits(Dtype dtype) { return dtype == Dtype::Fp32 ? 32 : dtype == Dtype::E4m3 ? 8 : 16; }
}  // namespace batchedGemm::trtllm::gen
using batchedGemm::trtllm::gen::Dtype;

$helpers
$launch_macros

// Two of its six pairs of types, for a third of the build time.
#undef LAUNCH_EXPW
#define LAUNCH_EXPW(launch, data, kernel, unroll, ...)                                 \
  if (data.mDtypeElt == Dtype::Fp16) {                                                 \
    launch(data, LAUNCH_ESC(cutlass::half_t, float, unroll), kernel, __VA_ARGS__);     \
  } else {                                                                             \
    launch(data, LAUNCH_ESC(cutlass::bfloat16_t, float, unroll), kernel, __VA_ARGS__); \
  }

$declarations
}
$kernels
}
}  // namespace moe::dev, opened by the helpers

namespace trtllm {
using cutlass::sizeof_bits;
$block_per_token
}

namespace cute_dsl {
using ElemCopyType = uint4;
template <typename T>
constexpr int elemPerCopy() { return sizeof(ElemCopyType) / sizeof(T); }
#define TLLM_CHECK_WITH_INFO(holds, ...) if (!(holds)) throw std::invalid_argument("size")
$unpermute
}

struct Call {
  void *rows, *index, *scales, *experts, *bias, *out, *stream;
  int64_t dtype, tokens, top_k, hidden, row_stride, num_experts, dependent, in_token_order;
};

extern "C" int trtllm_gen(Call const* call) try {
  moe::dev::finalize::Data data{};
  data.mDtypeElt = Dtype(call->dtype);
  data.mDtypeExpW = Dtype::Fp32;
  data.mUsePdl = call->dependent;
  data.inPtr = call->rows;
  data.outPtr = call->out;
  data.expertWeightsPtr = call->scales;
  data.expandedIdxToPermutedIdx = (int32_t*)call->index;
  data.numTokens = call->tokens;
  data.topK = call->top_k;
  data.hiddenDim = call->hidden;
  data.hiddenDimPadded = call->row_stride;
  moe::dev::finalize::run(data, call->stream);
  return cudaSuccess;
} catch (std::exception const&) {
  return cudaErrorUnknown;
}

template <typename T>
int launch_block_per_token(Call const& call) {
  cudaLaunchAttribute dependent{cudaLaunchAttributeProgrammaticStreamSerialization};
  dependent.val.programmaticStreamSerializationAllowed = call.dependent;
  cudaLaunchConfig_t config{dim3(call.tokens), dim3(trtllm::FINALIZE_THREADS_PER_BLOCK), 0, (cudaStream_t)call.stream,
                            &dependent, 1};
  return cudaLaunchKernelEx(&config, trtllm::finalizeMoeRoutingKernel<T, T, T, trtllm::ScaleMode::DEFAULT>,
                            (T const*)call.rows, (T*)call.out, (T const*)call.bias, (float const*)call.scales,
                            (int const*)call.index, (int const*)call.experts, call.row_stride, call.hidden, call.top_k,
                            int(call.num_experts), 0);
}

extern "C" int block_per_token(Call const* call) {
  if (Dtype(call->dtype) == Dtype::Fp32) return launch_block_per_token<float>(*call);
  if (Dtype(call->dtype) == Dtype::Fp16) return launch_block_per_token<cutlass::half_t>(*call);
  return launch_block_per_token<cutlass::bfloat16_t>(*call);
}

template <typename T>
int launch_unpermute(Call const& call) try {
  cute_dsl::moeUnpermute((T const*)call.rows, (T*)call.out, (int32_t const*)call.index, (float const*)call.scales,
                         call.tokens, call.hidden, call.top_k, call.in_token_order, call.dependent,
                         (cudaStream_t)call.stream);
  return cudaGetLastError();
} catch (std::exception const&) {
  return cudaErrorInvalidValue;
}

extern "C" int unpermute(Call const* call) {
  return Dtype(call->dtype) == Dtype::Fp16 ? launch_unpermute<half>(*call) : launch_unpermute<__nv_bfloat16>(*call);
}
