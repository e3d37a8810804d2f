#include "tests/c/support/ahead.h"

gx_ahead_mock gx_test_ahead;

static gx_status replay_ahead(gx_device *device, gx_recording *recording, gx_error *error) {
    gx_test_ahead.replays++;
    gx_test_ahead.has_fault |= gx_test_ahead.first_faulty <= gx_test_ahead.replays &&
                               gx_test_ahead.replays <= gx_test_ahead.last_faulty;
    return gx_cpu_backend.replay(device, recording, error);
}

static gx_status wait_ahead(gx_device *device, gx_fault *fault, gx_error *error) {
    GX_TRY(gx_cpu_backend.wait(device, fault, error));
    if (gx_test_ahead.has_fault)
        *fault = (gx_fault){1, 777};
    gx_test_ahead.has_fault = false;
    return GX_OK;
}

static gx_status record_event_ahead(gx_device *device, size_t event, gx_span from,
                                    gx_error *error) {
    (void)device;
    (void)from;
    (void)error;
    assert_int_equal(event, gx_test_ahead.events++ % GX_EVENTS);
    return GX_OK;
}

static gx_status read_ahead(gx_device *device, size_t event, gx_span from, void *bytes,
                            bool *has_fault, gx_error *error) {
    (void)event;
    *has_fault = gx_test_ahead.has_fault;
    return gx_cpu_backend.read(device, from, bytes, error);
}

void gx_test_let_run_ahead(void **state, size_t first_faulty, size_t last_faulty) {
    gx_test_ahead.events = gx_test_ahead.replays = 0;
    gx_test_ahead.first_faulty = first_faulty;
    gx_test_ahead.last_faulty = last_faulty;
    gx_test_ahead.backend = gx_cpu_backend;
    gx_test_ahead.backend.replay = replay_ahead;
    gx_test_ahead.backend.wait = wait_ahead;
    gx_test_ahead.backend.record_event = record_event_ahead;
    gx_test_ahead.backend.read_at_event = read_ahead;
    ((gx_test *)*state)->tools.backend = &gx_test_ahead.backend;
}
