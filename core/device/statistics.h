/* What an executor has done, for `gx` and the tests. */
#ifndef GX_CORE_DEVICE_STATISTICS_H
#define GX_CORE_DEVICE_STATISTICS_H

#include <stdint.h>

/* Counts since the executor was opened. */
typedef struct gx_statistics {
    uint64_t plans_made;
    uint64_t kernels_compiled; /* not counting those that a cache supplied */
    uint64_t kernels_loaded;
    uint64_t device_allocations;
    uint64_t device_bytes;   /* now, on all devices, with the weights that it shares */
    uint64_t bytes_uploaded; /* of tensors; the parameter block does not count */
    uint64_t bytes_downloaded;
    uint64_t recordings_made;
    uint64_t replays;
    uint64_t eager_launches;
    uint64_t most_device_bytes; /* that one device has held at once */
    uint64_t general_runs;      /* of segments, while their own kernels were not there */
} gx_statistics;

#endif
