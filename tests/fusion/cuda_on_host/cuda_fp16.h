// The few half-precision conversions that the CUDA driver uses.
#pragma once

#include <cstdint>
#include <cstring>

inline _Float16 __ushort_as_half(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }
inline uint16_t __half_as_ushort(_Float16 half) { return __builtin_bit_cast(uint16_t, half); }
inline float __half2float(_Float16 half) { return half; }
inline _Float16 __float2half_rn(float value) { return value; }
