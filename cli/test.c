/* gx test. Folders run in worker processes, so that a crash, a hang or a lost device fails one
 * folder and not the rest. */
#include "base/os/machine.h"
#include "cli/commands.h"
#include "cli/folder.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct outcome {
    pid_t worker; /* that is running it now, or 0 */
    bool has_passed;
    bool has_fallback;
    gx_error error;
} outcome;

/* Shared by all processes. */
typedef struct ledger {
    atomic_size_t next;
    atomic_size_t finished;
    atomic_bool is_abandoned;
    gx_error cause; /* of abandoning */
    outcome outcomes[];
} ledger;

typedef struct suite {
    cli_context *context;
    cli_words folders;
    ledger *ledger;
} suite;

static void abandon(ledger *shared, const gx_error *cause) {
    if (!atomic_exchange(&shared->is_abandoned, true))
        shared->cause = *cause;
}

/* An executor on an empty model checks the options once, and keeps the devices open between
 * folders. */
static gx_status hold_devices(cli_session *session, gx_error *error) {
    static const uint8_t empty_model[] = {0x3a, 0x00}; /* field 7, the graph, of no bytes */
    GX_TRY(gx_model_load_memory(empty_model, sizeof empty_model, NULL, &session->model, error));
    return cli_session_open(session, error);
}

static void run_folders(const suite *tests) {
    ledger *shared = tests->ledger;
    const cli_options *options = &tests->context->options;
    cli_session holder = {.options = options};
    gx_error error = {0};
    gx_status status = hold_devices(&holder, &error);
    if (status != GX_OK)
        abandon(shared, &error);
    cli_options for_folders = *options;
    for_folders.tools.donor = holder.executor;
    while (!shared->is_abandoned && status != GX_DEVICE_ERROR && status != GX_DEVICE_LOST) {
        size_t index = shared->next++;
        if (index >= tests->folders.count)
            break;
        outcome *result = &shared->outcomes[index];
        result->worker = getpid();
        alarm(options->timeout_s < INT32_MAX ? (unsigned)options->timeout_s : 0);
        status = cli_folder_run(&for_folders, tests->folders.items[index], index,
                                &result->has_fallback, &result->error);
        alarm(0);
        result->has_passed = status == GX_OK;
        result->worker = 0;
        size_t finished = ++shared->finished;
        if (isatty(STDERR_FILENO))
            (void)fprintf(stderr, "\r%zu of %zu", finished, tests->folders.count);
    }
    cli_session_close(&holder);
}

static bool start_worker(const suite *tests) {
    (void)fflush(NULL);
    pid_t worker = fork();
    if (worker != 0)
        return worker > 0;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    run_folders(tests);
    exit(EXIT_SUCCESS);
}

/* Fails the folder that a worker died in. Dying outside one spoils the whole run. */
static void record_death(const suite *tests, pid_t worker, int status) {
    gx_error cause = {0};
    if (WIFSIGNALED(status) && WTERMSIG(status) == SIGALRM)
        gx_fail(&cause, GX_FAULT, "it ran for more than %zu s", tests->context->options.timeout_s);
    else if (WIFSIGNALED(status))
        gx_fail(&cause, GX_INTERNAL, "the process died: %s", strsignal(WTERMSIG(status)));
    else
        gx_fail(&cause, GX_INTERNAL, "the process exited with status %d", WEXITSTATUS(status));
    for (size_t index = 0; index < tests->folders.count; index++) {
        if (tests->ledger->outcomes[index].worker == worker) {
            tests->ledger->outcomes[index] = (outcome){.error = cause};
            tests->ledger->finished++;
            return;
        }
    }
    gx_error_prefix(&cause, GX_INTERNAL, "outside any test");
    abandon(tests->ledger, &cause);
}

static gx_status supervise(const suite *tests, gx_error *error) {
    const ledger *shared = tests->ledger;
    size_t jobs = tests->context->options.jobs;
    size_t running = 0;
    (void)signal(SIGCHLD, SIG_DFL); /* an inherited SIG_IGN would hide how workers end */
    for (;;) {
        while (running < jobs && running < tests->folders.count &&
               shared->next < tests->folders.count && !shared->is_abandoned && start_worker(tests))
            running++;
        if (running == 0)
            break;
        int status = 0;
        pid_t worker = wait(&status);
        if (worker < 0)
            return gx_fail(error, GX_INTERNAL, "cannot wait for a worker: %s", strerror(errno));
        running--;
        if (status != 0)
            record_death(tests, worker, status);
    }
    if (shared->finished < tests->folders.count && !shared->is_abandoned)
        return gx_fail(error, GX_NO_MEMORY, "cannot start a worker: %s", strerror(errno));
    return GX_OK;
}

static void add_failures(const suite *tests) {
    gx_text *json = &tests->context->json;
    cli_json_open(json, "failures", '[');
    for (size_t index = 0; index < tests->folders.count; index++) {
        const outcome *result = &tests->ledger->outcomes[index];
        if (result->has_passed)
            continue;
        cli_json_open(json, NULL, '{');
        cli_json_text(json, "name", tests->folders.items[index]);
        cli_json_text(json, "reason", result->error.message);
        cli_json_close(json, '}');
    }
    cli_json_close(json, ']');
}

static void add_passes_with_fallback(const suite *tests) {
    gx_text *json = &tests->context->json;
    cli_json_open(json, "passed_with_fallback", '[');
    for (size_t index = 0; index < tests->folders.count; index++) {
        const outcome *result = &tests->ledger->outcomes[index];
        if (result->has_passed && result->has_fallback)
            cli_json_text(json, NULL, tests->folders.items[index]);
    }
    cli_json_close(json, ']');
}

static void report(const suite *tests) {
    cli_context *context = tests->context;
    size_t passed = 0;
    size_t without_fallback = 0;
    for (size_t index = 0; index < tests->folders.count; index++) {
        const outcome *result = &tests->ledger->outcomes[index];
        passed += result->has_passed;
        without_fallback += result->has_passed && !result->has_fallback;
        if (!result->has_passed && !context->options.is_json)
            printf("FAIL %s: %s\n", cli_plain(context->arena, tests->folders.items[index]),
                   cli_plain(context->arena, result->error.message));
    }
    size_t failed = tests->folders.count - passed;
    context->has_failed = failed > 0;
    cli_json_count(&context->json, "passed", passed);
    cli_json_count(&context->json, "failed", failed);
    cli_json_count(&context->json, "passed_without_fallback", without_fallback);
    add_failures(tests);
    add_passes_with_fallback(tests);
    if (!context->options.is_json)
        printf("%zu passed (%zu without fallback), %zu failed\n", passed, without_fallback, failed);
}

static gx_status run_suite(void *argument, gx_error *error) {
    const suite *tests = argument;
    /* A lone folder stays in this process, where a debugger sees it. */
    if (tests->folders.count == 1 && tests->context->options.timeout_s == 0)
        run_folders(tests);
    else
        GX_TRY(supervise(tests, error));
    if (isatty(STDERR_FILENO))
        (void)fputs("\r\033[K", stderr);
    if (tests->ledger->is_abandoned) {
        *error = tests->ledger->cause;
        return error->status;
    }
    report(tests);
    return GX_OK;
}

gx_status cli_test(cli_context *context, gx_error *error) {
    suite tests = {.context = context};
    GX_TRY(cli_folders_find(context->arena, &context->options.paths, &tests.folders, error));
    cli_options *options = &context->options;
    for (size_t index = 0; options->output_folder && index < tests.folders.count; index++)
        cli_folder_note_files(context->arena, tests.folders.items[index], &options->test_files);
    if (options->run.threads == 0 && options->jobs > 1)
        options->run.threads = (gx_cpu_count() + options->jobs - 1) / options->jobs;
    size_t size = sizeof(ledger) + tests.folders.count * sizeof(outcome);
    tests.ledger = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (tests.ledger == MAP_FAILED)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    gx_status status = gx_arena_guard(context->arena, run_suite, &tests, error);
    munmap(tests.ledger, size);
    return status;
}
