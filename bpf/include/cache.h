/* Hashing, and caches of words by a hash. */
#pragma once

#include "include/kernel.h"

INLINE u64 mix(u64 hash, u64 word)
{
    hash = (hash ^ word) * 0x9e3779b97f4a7c15;
    return hash ^ (hash >> 29);
}

/* There is no lock: `check` covers the key and the value, so a torn entry reads as a miss. */
struct cached_word {
    u64 value;
    u64 check;
};
#define CACHED_WORDS 4096
#define WORD_CACHE(name) MAP(name, MAP_ARRAY, u32, struct cached_word, CACHED_WORDS, 0)

/* What `cache_put` was last given for this key, or `missing`. */
INLINE u64 cache_get(void *cache, u64 key, u64 missing)
{
    struct cached_word *cached = array_entry(cache, (key >> 32) % CACHED_WORDS);
    if (!cached)
        return missing;
    u64 value = *(volatile u64 *)&cached->value;
    return cached->check == mix(key, value) ? value : missing;
}

INLINE void cache_put(void *cache, u64 key, u64 value)
{
    struct cached_word *cached = array_entry(cache, (key >> 32) % CACHED_WORDS);
    if (cached)
        *cached = (struct cached_word){value, mix(key, value)};
}
