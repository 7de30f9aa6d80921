// Scatters that combine.
template <bool Wide> struct tf_word { typedef u32 type; };
template <> struct tf_word<true> { typedef u64 type; };

// Replaces an element by a function of it. A narrow element is swapped with the rest of its
// 32-bit word, which exists since allocations are padded.
template <class T, class Update> TF_INLINE void tf_update(T* element, Update update) {
  typedef typename tf_word<sizeof(T) == 8>::type Word;
  const int offset = (int)((u64)element % sizeof(Word));
  const int shift = 8 * offset;
  const Word mask = ~(Word)0 >> 8 * (sizeof(Word) - sizeof(T)) << shift;
  Word* word = (Word*)((char*)element - offset);
  Word seen = *(volatile Word*)word, expected;
  do {
    expected = seen;
    Word bits = (seen & mask) >> shift;
    T value;
    memcpy(&value, &bits, sizeof(T));
    value = update(value);
    memcpy(&bits, &value, sizeof(T));
    const Word next = (seen & ~mask) | bits << shift;
    if (next != seen) seen = atomicCAS(word, expected, next);
  } while (seen != expected);
}

// The hardware's f32 addition flushes subnormal numbers. Beside a value of 2^-100 or more they
// round away in any case, and no sum with it is subnormal.
TF_INLINE void tf_atomic_add(float* element, float value) {
  if (fabsf(value) >= 7.9e-31f) {
    atomicAdd(element, value);
  } else {
    tf_update(element, [=](float old) -> float { return old + value; });
  }
}
