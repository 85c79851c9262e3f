// Number formats. Each packs 32 / BITS elements into a word, the first in the low bits:
//   decode(word, i)   the value of element i
//   encode(values)    a word of values, rounded to nearest even
// Where a GPU lacks the conversion instruction, software gives the same bits.
#pragma once
#include "common/base.cuh"

DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_bits(float value) { return __float_as_uint(value); }
DEVICE bool is_nan(float value) { return value != value; }
DEVICE float quiet_nan() { return as_float(0x7FFFFFFF); }

// The magnitude bits of a saturating format with MANTISSA bits, whose least normal is 2^LEAST.
// Adding a power of two whose last place is the format's step makes the adder do the rounding.
template <int MANTISSA, int LEAST> DEVICE u32 round_magnitude(float value, float largest) {
  constexpr u32 LEAST_BITS = (127 + LEAST) << 23, DROPPED = 23 - MANTISSA;
  const float magnitude = fminf(fabsf(value), largest);
  const u32 binade = max(as_bits(magnitude) & 0x7F800000, LEAST_BITS);
  const u32 magic = binade + (DROPPED << 23);
  return as_bits(magnitude + as_float(magic)) - magic + ((binade - LEAST_BITS) >> DROPPED);
}

template <int MANTISSA, int LEAST> DEVICE u32 encode_fp8_in_software(const float (&values)[4], float largest) {
  u32 word = 0;
  UNROLL for (int i = 0; i < 4; ++i) {
    const u32 code = round_magnitude<MANTISSA, LEAST>(values[i], largest) | (as_bits(values[i]) >> 24 & 0x80);
    word |= (is_nan(values[i]) ? 0x7F : code) << 8 * i;
  }
  return word;
}

// CUDA 12.0 has the FP8 instruction only for sm_90, though sm_89 can run it.
#if __CUDA_ARCH__ >= 900 || __CUDA_ARCH__ == 890 && (__CUDACC_VER_MAJOR__ > 12 || __CUDACC_VER_MINOR__ > 0)
#define HAS_FP8_CONVERSION 1
#endif

// Every Blackwell has the FP4 instruction, in code for its own family. CUDA 12.8 has no macro for that.
#if __CUDA_ARCH_FAMILY_SPECIFIC__ >= 1000 || defined(__CUDA_ARCH_FEAT_SM100_ALL) || \
    defined(__CUDA_ARCH_FEAT_SM101_ALL) || defined(__CUDA_ARCH_FEAT_SM120_ALL)
#define HAS_FP4_CONVERSION 1
#endif

#define ENCODE_FP8(format, word, v) \
  asm("{ .reg .b16 low, high;\n"    \
      "cvt.rn.satfinite." format    \
      "x2.f32 low, %2, %1;\n"       \
      "cvt.rn.satfinite." format    \
      "x2.f32 high, %4, %3;\n"      \
      "mov.b32 %0, {low, high}; }"  \
      : "=r"(word)                  \
      : "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]))

struct F32 {
  static constexpr u32 BITS = 32;
  static constexpr float LARGEST = 0x1.FFFFFEp127f;
  static DEVICE float decode(u32 word, int) { return as_float(word); }
  static DEVICE u32 encode(const float (&values)[1]) { return as_bits(values[0]); }
};

struct F16 {
  static constexpr u32 BITS = 16;
  static constexpr float LARGEST = 65504.0f;
  static DEVICE float decode(u32 word, int i) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(word >> 16 * i)));
    return value;
  }
  static DEVICE u32 encode(const float (&values)[2]) {
    u32 word;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(values[0]), "f"(values[1]));
#else
    asm("{ .reg .b16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high}; }"
        : "=r"(word)
        : "f"(values[0]), "f"(values[1]));
#endif
    return word;
  }
};

struct BF16 {
  static constexpr u32 BITS = 16;
  static constexpr float LARGEST = 0x1.FEp127f;
  static DEVICE float decode(u32 word, int i) { return as_float(i ? word & 0xFFFF0000 : word << 16); }
  static DEVICE u32 encode(const float (&values)[2]) {
    u32 word = 0;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(values[0]), "f"(values[1]));
#else
    UNROLL for (int i = 0; i < 2; ++i) {
      const u32 bits = as_bits(values[i]);
      word |= (is_nan(values[i]) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16) << 16 * i;
    }
#endif
    return word;
  }
};

struct E4M3 {
  static constexpr u32 BITS = 8;
  static constexpr float LARGEST = 448.0f;
  static DEVICE float decode(u32 word, int i) {
    // Read as the low exponent bits and high mantissa bits of an F32, a code is 2^120 too small.
    const u32 code = word >> 8 * i, magnitude = code & 0x7F;
    return magnitude == 0x7F ? quiet_nan() : as_float((code & 0x80) << 24 | magnitude << 20) * 0x1p120f;
  }
  static DEVICE u32 encode(const float (&values)[4]) {
#if HAS_FP8_CONVERSION
    u32 word;
    ENCODE_FP8("e4m3", word, values);
    return word;
#else
    return encode_fp8_in_software<3, -6>(values, LARGEST);
#endif
  }
};

struct E5M2 {
  static constexpr u32 BITS = 8;
  static constexpr float LARGEST = 57344.0f;
  static DEVICE float decode(u32 word, int i) { return F16::decode(word >> 8 * i << 8, 0); }
  static DEVICE u32 encode(const float (&values)[4]) {
#if HAS_FP8_CONVERSION
    u32 word;
    ENCODE_FP8("e5m2", word, values);
    return word;
#else
    return encode_fp8_in_software<2, -14>(values, LARGEST);
#endif
  }
};

struct E2M1 {
  static constexpr u32 BITS = 4;
  static constexpr float LARGEST = 6.0f;
  static DEVICE float decode(u32 word, int i) {
    const u32 code = word >> 4 * i;
    return as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126f;
  }
  // A NaN must be positive, as every product is.
  static DEVICE u32 encode(const float (&values)[8]) {
    u32 word = 0;
#if HAS_FP4_CONVERSION
    UNROLL for (int i = 0; i < 8; i += 2) {
      u32 pair;
      asm("{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, %2, %1; cvt.u32.u8 %0, pair; }"
          : "=r"(pair)
          : "f"(values[i]), "f"(values[i + 1]));
      word |= pair << 4 * i;
    }
    return word;
#else
    // As a function of the magnitude, the code is the least of three lines, one for each step size.
    // Adding 2^23 rounds each once, to even, and leaves the result in the low bits.
    constexpr float MAGIC = 0x1p23f;
    u32 signs = 0;
    UNROLL for (int i = 7; i >= 0; --i) {
      const float a = fminf(fabsf(values[i]), LARGEST);
      word =
          word * 16 + min(min(as_bits(fmaf(a, 2, MAGIC)), as_bits(a + (MAGIC + 2))), as_bits(fmaf(a, 0.5f, MAGIC + 4)));
      signs = __funnelshift_l(as_bits(values[i]), signs, 4);
    }
    return word - as_bits(MAGIC) * 0x11111111 | signs & 0x88888888;
#endif
  }
};

// A power of two, for scales. It has no `encode`: scales are made one at a time.
struct E8M0 {
  static constexpr u32 BITS = 8;
  static DEVICE float decode(u32 word, int i) { return value(word >> 8 * i & 0xFF); }
  static DEVICE float value(u32 code) {
    return code == 0xFF ? quiet_nan() : code == 0 ? 0x1p-127f : as_float(code << 23);
  }
  static DEVICE u32 at_least(float magnitude) {
    if (is_nan(magnitude)) return 0xFF;
    return magnitude <= 0x1p-127f ? 0 : min(ceil_div(as_bits(magnitude), 1 << 23), 0xFEu);
  }
};

// Eight neighbouring elements, packed as they are in memory.
template <class T> struct alignas(T::BITS < 16 ? T::BITS : 16) Line {
  static constexpr u32 PER_WORD = 32 / T::BITS, WORDS = 8 / PER_WORD;
  u32 words[WORDS];

  DEVICE float operator[](u32 j) const { return T::decode(words[j / PER_WORD], j % PER_WORD); }
  DEVICE u32 code(u32 j) const { return words[j / PER_WORD] >> j % PER_WORD * T::BITS & u32((u64(1) << T::BITS) - 1); }
  // Sets the bits of an element that is still zero.
  DEVICE void insert(u32 j, u32 code) { words[j / PER_WORD] |= code << j % PER_WORD * T::BITS; }
};

// The line of `value(j)`, rounded to T.
template <class T, class Value> DEVICE Line<T> make_line(Value value) {
  Line<T> line;
  UNROLL for (u32 w = 0; w < Line<T>::WORDS; ++w) {
    float values[Line<T>::PER_WORD];
    UNROLL for (u32 e = 0; e < Line<T>::PER_WORD; ++e) values[e] = value(w * Line<T>::PER_WORD + e);
    line.words[w] = T::encode(values);
  }
  return line;
}

// The unsigned type of one whole-byte element.
template <class T> using Bits = Either<T::BITS == 8, u8, Either<T::BITS == 16, u16, u32>>;

template <class T> DEVICE u32 load_code(const u8* row, u32 col) {
  return T::BITS == 4 ? row[col / 2] >> col % 2 * 4 & 0xF : reinterpret_cast<const Bits<T>*>(row)[col];
}

template <class T> DEVICE float load_element(const u8* row, u32 col) { return T::decode(load_code<T>(row, col), 0); }

template <class T> DEVICE void store_element(u8* row, u32 col, float value) {
  const float values[32 / T::BITS] = {value};
  reinterpret_cast<Bits<T>*>(row)[col] = Bits<T>(T::encode(values));
}
