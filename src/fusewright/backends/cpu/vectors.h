// The vectors of a "simd" loop. Each operation has a portable form, and an instruction where a compiler would miss it.
template <class T, int N> struct fw_vector_of {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

template <class T, int N> using fw_vector = typename fw_vector_of<T, N>::type;

// The vector with as many lanes as V, of another type.
template <class T, class V> using fw_like = fw_vector<T, sizeof(V) / sizeof(V{}[0])>;

// How many of a loop's lanes one register holds.
constexpr int fw_width(int lanes) {
#if __AVX512F__
  return lanes < 16 ? lanes : 16;
#elif __AVX2__
  return lanes < 8 ? lanes : 8;
#else
  return lanes < 4 ? lanes : 4;
#endif
}

// The vector of lane(0), lane(1) and so on.
template <class T, class Lane, int... I> INLINE auto fw_each(Lane lane, fw_sequence<I...>) {
  return fw_vector<T, sizeof...(I)>{(T)lane(I)...};
}
template <class T, int N, class Lane> INLINE auto fw_each(Lane lane) { return fw_each<T>(lane, fw_up_to<N>()); }

template <class T, int N> INLINE auto fw_splat(T x) { return x - fw_vector<T, N>{}; }

// Loads adjacent elements, and extends each to a T. g++ would convert the lanes one by one.
template <class T, int N, class From> INLINE auto fw_load_vector(const From* from) {
  constexpr bool is_signed = From(-1) < 0;
  fw_vector<T, N> wide;
#if __AVX2__ && !__clang__
  if constexpr (sizeof(From) < sizeof(T) && sizeof wide >= 16) {
    const auto& memory = *(const From(*)[N])from;  // from a register, these have half the throughput
    if constexpr (sizeof(T) == 2) asm("vpmovzxbw %1, %0" : "=x"(wide) : "m"(memory));
    else if constexpr (sizeof(From) == 1 && is_signed) asm("vpmovsxbd %1, %0" : "=v"(wide) : "m"(memory));
    else if constexpr (sizeof(From) == 1) asm("vpmovzxbd %1, %0" : "=v"(wide) : "m"(memory));
    else if constexpr (is_signed) asm("vpmovsxwd %1, %0" : "=v"(wide) : "m"(memory));
    else asm("vpmovzxwd %1, %0" : "=v"(wide) : "m"(memory));
    return wide;
  }
#endif
  fw_vector<From, N> loaded;
  __builtin_memcpy(&loaded, from, sizeof loaded);
#if __aarch64__ && !__clang__
  if constexpr (sizeof(From) < sizeof(T) && N == 4) {
    const auto bits = fw_bitcast<fw_vector<float, sizeof(From)>>(loaded);
    if constexpr (sizeof(T) == 2) asm("uxtl %0.8h, %1.8b" : "=w"(wide) : "w"(bits[0]));
    else if constexpr (sizeof(From) == 1 && is_signed) asm("sxtl %0.8h, %1.8b; sxtl %0.4s, %0.4h" : "=w"(wide) : "w"(bits[0]));
    else if constexpr (sizeof(From) == 1) asm("uxtl %0.8h, %1.8b; uxtl %0.4s, %0.4h" : "=w"(wide) : "w"(bits[0]));
    else if constexpr (is_signed) asm("sxtl %0.4s, %1.4h" : "=w"(wide) : "w"(bits));
    else asm("uxtl %0.4s, %1.4h" : "=w"(wide) : "w"(bits));
    return wide;
  }
#endif
  return __builtin_convertvector(loaded, decltype(wide));
}

// Picks lanes of two vectors by their numbers, of which the second's follow the first's.
template <int... LANES, class V> INLINE V fw_pick(V a, V b) {
#if __clang__
  return __builtin_shufflevector(a, b, LANES...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){LANES...});
#endif
}

// Loads every second element. The two loads overlap by one, so that they end at the last element that is wanted.
template <class T, class From, int... I> INLINE auto fw_load_alternate(const From* from, fw_sequence<I...>) {
  constexpr int N = sizeof...(I);
  const auto low = fw_load_vector<T, N>(from), high = fw_load_vector<T, N>(from + N - 1);
  if constexpr (N == 8) {  // one shuffle within the halves and one across them, where g++ would take two across
    const auto pairs = (fw_vector<double, 4>)fw_pick<0, 2, 9, 11, 4, 6, 13, 15>(low, high);
    return (fw_vector<T, N>)fw_pick<0, 2, 1, 3>(pairs, pairs);
  } else {
    return fw_pick<(2 * I + (2 * I >= N))...>(low, high);
  }
}
template <class T, int N, class From> INLINE auto fw_load_alternate(const From* from) { return fw_load_alternate<T>(from, fw_up_to<N>()); }

// Adds up the lanes by halves.
template <int HALF, class V, int... I> INLINE float fw_sum_lanes(V x, fw_sequence<I...> lanes) {
  if constexpr (HALF == 0) return x[0];
  else return fw_sum_lanes<HALF / 2>(x + fw_pick<(I ^ HALF)...>(x, x), lanes);
}
template <int N> INLINE float fw_sum_lanes(const float* from) { return fw_sum_lanes<N / 2>(fw_load_vector<float, N>(from), fw_up_to<N>()); }

template <class T, class V> INLINE void fw_store_vector(T* to, V x) { __builtin_memcpy(to, &x, sizeof x); }

// Looks each lane's index up in a table of SIZE elements: a permutation for each register of it, and blends.
template <int SIZE, class V> INLINE auto fw_look_up(const float* table, V index) {
  constexpr int N = sizeof(V) / 4;
  if constexpr (N < 8) {  // loads are quicker than so many blends
    return fw_each<float, N>([&](int i) ALWAYS_INLINE { return table[index[i]]; });
  } else if constexpr (SIZE > N) {
    const auto is_high = (fw_like<i32, V>)(index << (32 - __builtin_ctz(SIZE))) < 0;
    return is_high ? fw_look_up<SIZE / 2>(table + SIZE / 2, index) : fw_look_up<SIZE / 2>(table, index);
  } else {
#if __clang__
    return __builtin_shufflevector(fw_load_vector<float, N>(table), index);
#else
    return __builtin_shuffle(fw_load_vector<float, N>(table), index);
#endif
  }
}

template <class V> INLINE V fw_vector_fma(V a, V b, V c) {
#if __aarch64__
  if constexpr (sizeof(V) == 16) {
    asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
    return c;
  }
#elif __FMA__ && !__clang__
  if constexpr (sizeof(V) == 16) return __builtin_ia32_vfmaddps(a, b, c);
  if constexpr (sizeof(V) == 32) return __builtin_ia32_vfmaddps256(a, b, c);
#if __AVX512F__
  if constexpr (sizeof(V) == 64) return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#endif
#endif
  return fw_each<float, sizeof(V) / 4>([&](int i) ALWAYS_INLINE { return FMA(a[i], b[i], c[i]); });
}

template <class V> INLINE V fw_multiply_add(V a, V b, V c) {
#if __FMA__ || __ARM_FEATURE_FMA
  return fw_vector_fma(a, b, c);
#else
  return a * b + c;
#endif
}

template <class V> INLINE auto fw_vector_from_bfloat16(V x) { return (fw_like<float, V>)(x << 16); }

template <class V> INLINE V fw_vector_round_bfloat16(V x) {
  const auto bits = (fw_like<u32, V>)x;
  return (V)((bits + 0x7fffu + (bits >> 16 & 1) | (fw_like<u32, V>)(x != x)) & 0xffff0000u);
}

// The lanes of float16 and of float8 have 16 bits.
template <class V> INLINE auto fw_vector_from_float16(V x) {
  fw_like<float, V> wide;
#if __F16C__
  if constexpr (sizeof(V) >= 16) asm("vcvtph2ps %1, %0" : "=x"(wide) : "x"(x));
  else
#elif __aarch64__
  if constexpr (sizeof(V) == 8) asm("fcvtl %0.4s, %1.4h" : "=w"(wide) : "w"(x));
  else
#endif
    wide = fw_each<float, sizeof(V) / 2>([&](int i) ALWAYS_INLINE { return fw_from_float16(x[i]); });
  return wide;
}

template <class V> INLINE V fw_vector_round_float16(V x) {
  fw_like<u16, V> narrow;
#if __F16C__
  if constexpr (sizeof(V) >= 32) asm("vcvtps2ph $0, %1, %0" : "=x"(narrow) : "x"(x));
  else
#elif __aarch64__
  if constexpr (sizeof(V) == 16) asm("fcvtn %0.4h, %1.4s" : "=w"(narrow) : "w"(x));
  else
#endif
    narrow = fw_each<u16, sizeof(V) / 4>([&](int i) ALWAYS_INLINE { return fw_to_float16(x[i]); });
  return fw_vector_from_float16(narrow);
}

template <class V> INLINE auto fw_vector_from_float8_e5m2(V x) { return fw_vector_from_float16(x << 8); }

// Shifted by 7, the bits are those of a float16 that is 256 times too small, but with the sign in the exponent's top
// bit. Adding that bit moves it up. Only a NaN's ones carry into it first, which leaves an exponent of all ones.
template <class V> INLINE auto fw_vector_from_float8_e4m3fn(V x) {
  const V shifted = x << 7;
  return fw_vector_from_float16(shifted + ((shifted + 0x80) & 0x4000)) * 256.0f;
}
