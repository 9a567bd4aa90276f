/* Small helpers for the probes' programs. */
#pragma once

#include "include/kernel.h"

/* A probe's tag as a struct of 8 bytes, which `pack_tag` in Python has filled. */
#define TAG_AS(type, tag)                                                                          \
    (((union {                                                                                     \
         u64 word;                                                                                 \
         struct type members;                                                                      \
     }){tag})                                                                                      \
         .members)

/* The entry of a hash map, which is inserted with zeros if need be. NULL if the map is full. */
#define LOOKUP_OR_INSERT(map, key)                                                                 \
    ({                                                                                             \
        typeof(map.value) entry_ = bpf_map_lookup_elem(&map, key);                                 \
        if (!entry_) {                                                                             \
            bpf_map_update_elem(&map, key, &(typeof(*map.value)){}, UPDATE_NOEXIST);               \
            entry_ = bpf_map_lookup_elem(&map, key);                                               \
        }                                                                                          \
        entry_;                                                                                    \
    })
