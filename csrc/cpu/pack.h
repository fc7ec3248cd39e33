// `kParts` hardware vectors treated as one value. Their dependency chains are interleaved, which out-of-order
// execution cannot do across a long loop body.
#pragma once

#include <type_traits>

#include "../call.h"

namespace sigmadepth {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
constexpr int kParts = 2;
constexpr int kVectorLanes = kVectorBytes / 4;
constexpr int kLanes = kParts * kVectorLanes;

typedef float Floats __attribute__((vector_size(kVectorBytes)));
typedef double Doubles __attribute__((vector_size(kVectorBytes)));
typedef int32_t Ints __attribute__((vector_size(kVectorBytes)));
typedef uint32_t Words __attribute__((vector_size(kVectorBytes)));

// Unaligned vector access.
typedef float UnalignedFloats __attribute__((vector_size(kVectorBytes), aligned(4)));
typedef int32_t UnalignedInts __attribute__((vector_size(kVectorBytes), aligned(4)));
INLINE UnalignedFloats& vector_at(float* first) { return *reinterpret_cast<UnalignedFloats*>(first); }
INLINE Floats vector_at(const float* first) { return *reinterpret_cast<const UnalignedFloats*>(first); }
INLINE Ints vector_at(const int32_t* first) { return *reinterpret_cast<const UnalignedInts*>(first); }

template <class Vector>
struct Pack {
  Vector part[kParts];

  // GCC would copy a plain struct in 16-byte pieces, and stall on reading it back as vectors.
  Pack() = default;
  INLINE Pack(const Pack& other) { *this = other; }
  INLINE Pack& operator=(const Pack& other) {
#pragma GCC unroll 4
    for (int i = 0; i < kParts; ++i) part[i] = other.part[i];
    return *this;
  }
};

template <class T>
constexpr bool kIsPack = false;
template <class Vector>
constexpr bool kIsPack<Pack<Vector>> = true;

template <class T>
INLINE auto get_part(const T& value, int i) {
  if constexpr (kIsPack<T>) return value.part[i];
  else return value;
}

// The pack of `generator(i)`.
template <class Generator>
INLINE auto generate(Generator generator) {
  Pack<decltype(generator(0))> result;
#pragma GCC unroll 4
  for (int i = 0; i < kParts; ++i) result.part[i] = generator(i);
  return result;
}

template <class Function, class... Arguments>
INLINE auto partwise(Function function, const Arguments&... arguments) {
  return generate([&](int i) { return function(get_part(arguments, i)...); });
}

#define PACK_OPERATOR(op)                                                         \
  template <class A, class B, class = std::enable_if_t<kIsPack<A> || kIsPack<B>>> \
  INLINE auto operator op(const A& a, const B& b) {                               \
    return partwise([](auto x, auto y) { return x op y; }, a, b);                 \
  }
PACK_OPERATOR(+)
PACK_OPERATOR(-)
PACK_OPERATOR(*)
PACK_OPERATOR(/)
PACK_OPERATOR(<)
PACK_OPERATOR(<=)
PACK_OPERATOR(>)
PACK_OPERATOR(==)
PACK_OPERATOR(&)
PACK_OPERATOR(|)
PACK_OPERATOR(<<)
PACK_OPERATOR(>>)
#undef PACK_OPERATOR

template <class Vector>
INLINE Pack<Vector> operator-(const Pack<Vector>& a) {
  return partwise([](Vector x) { return -x; }, a);
}

INLINE Pack<Ints> operator!(const Pack<Ints>& flags) {
  return partwise([](Ints x) { return ~x; }, flags);
}

template <class Vector, class B>
INLINE void operator+=(Pack<Vector>& a, const B& b) {
  a = a + b;
}

template <class Vector>
INLINE Pack<Vector> select(const Pack<Ints>& condition, const Pack<Vector>& a, const Pack<Vector>& b) {
  return partwise([](Ints c, Vector x, Vector y) { return c ? x : y; }, condition, a, b);
}

// The same bits as another type.
template <class To, class From>
INLINE To reinterpret(const Pack<From>& from) {
  return partwise([](From x) { return std::decay_t<decltype(To::part[0])>(x); }, from);
}

}  // namespace sigmadepth
