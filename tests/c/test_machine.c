/* CPUs and memory follow the affinity, and the quotas of made-up control groups. */
#include "base/os/files.h"
#include "base/os/machine.h"
#include "tests/c/support/test.h"

#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>

#define MOUNT GX_BINARY_DIR "/control-groups"

static void put(const char *folder, const char *name, const char *text) {
    char path[1024];
    gx_error error;
    assert_int_equal(gx_folder_make(folder, &error), GX_OK);
    (void)snprintf(path, sizeof path, "%s/%s", folder, name);
    gx_mapping contents = {(const uint8_t *)text, strlen(text)};
    assert_int_equal(gx_file_write(path, &contents, 1, &error), GX_OK);
}

static double quota_in(const char *membership) {
    put(MOUNT, "membership", membership);
    return gx_cpu_quota(MOUNT "/membership", MOUNT);
}

static void the_least_quota_of_a_group_and_its_parents_counts(void **state) {
    (void)state;
    put(MOUNT, "cpu.max", "max 100000\n");
    put(MOUNT "/pod", "cpu.max", "250000 100000\n");
    put(MOUNT "/pod/loose", "cpu.max", "400000 100000\n");
    put(MOUNT "/pod/tight", "cpu.max", "25000 50000\n");
    assert_true(isinf(quota_in("0::/\n")));
    assert_true(quota_in("0::/pod/loose\n") == 2.5);
    assert_true(quota_in("0::/pod/tight\n") == 0.5);
    assert_true(quota_in("0::/pod/unseen/deeper\n") == 2.5);
}

static void the_first_version_counts_by_its_cpu_controller(void **state) {
    (void)state;
    put(MOUNT "/cpu", "cpu.cfs_quota_us", "-1\n");
    put(MOUNT "/cpu", "cpu.cfs_period_us", "100000\n");
    put(MOUNT "/cpu/box", "cpu.cfs_quota_us", "300000\n");
    put(MOUNT "/cpu/box", "cpu.cfs_period_us", "100000\n");
    assert_true(quota_in("5:memory:/other\n4:cpu,cpuacct:/box\n") == 3);
    assert_true(isinf(quota_in("4:cpuset:/box\n3:cpu:/\nnonsense\n")));
    assert_true(isinf(gx_cpu_quota(MOUNT "/missing", MOUNT)));
}

static double memory_left_in(const char *membership) {
    put(MOUNT, "membership", membership);
    return gx_memory_left(MOUNT, MOUNT "/membership", MOUNT);
}

static void the_memory_left_is_the_least_of_the_machine_and_its_groups(void **state) {
    (void)state;
    put(MOUNT, "meminfo", "MemTotal:  900 kB\nMemAvailable:   100 kB\nSwapFree:  20 kB\n");
    put(MOUNT "/pod", "memory.max", "9000\n");
    put(MOUNT "/pod", "memory.current", "8000\n");
    put(MOUNT "/pod", "memory.stat", "anon 5000\ninactive_file 2000\nactive_file 500\n");
    put(MOUNT "/pod/loose", "memory.max", "max\n");
    put(MOUNT "/memory/box", "memory.limit_in_bytes", "7000\n");
    put(MOUNT "/memory/box", "memory.usage_in_bytes", "6000\n");
    put(MOUNT "/memory/box", "memory.stat", "inactive_file 1\ntotal_inactive_file 300\n");
    assert_true(memory_left_in("0::/\n") == 120 * 1024);
    assert_true(memory_left_in("0::/pod/loose\n") == 3500);
    assert_true(memory_left_in("5:memory:/box\n") == 1300);
}

static void the_affinity_counts(void **state) {
    (void)state;
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET((size_t)sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    assert_int_equal(gx_cpu_count(), 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_least_quota_of_a_group_and_its_parents_counts),
        cmocka_unit_test(the_first_version_counts_by_its_cpu_controller),
        cmocka_unit_test(the_memory_left_is_the_least_of_the_machine_and_its_groups),
        cmocka_unit_test(the_affinity_counts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL) != 0;
}
