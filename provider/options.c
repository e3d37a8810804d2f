/* Provider options, which the host keeps among the session's entries as "ep.<provider>.<key>". */
#include "provider/provider.h"

#include <strings.h>

static OrtStatus *choose(const OrtApi *ort, const char *key, const char *value,
                         const char *const *choices, const char *listed, int *out) {
    for (*out = 0; choices[*out]; (*out)++)
        if (strcmp(choices[*out], value) == 0)
            return NULL;
    return ep_fail(ort, ORT_INVALID_ARGUMENT, "graphexec: %s is '%s'; choose from %s", key, value,
                   listed);
}

static OrtStatus *read_count(const OrtApi *ort, const char *key, const char *value, int *out) {
    enum {
        MOST_DIGITS = 6
    };
    size_t length = strlen(value);
    if (length == 0 || length > MOST_DIGITS || strspn(value, "0123456789") != length)
        return ep_fail(ort, ORT_INVALID_ARGUMENT, "graphexec: %s cannot be '%s'", key, value);
    *out = (int)strtol(value, NULL, 10);
    return NULL;
}

static OrtStatus *set_backends(ep_session *session, const char *value) {
    if (session->gpu != EP_ON_HOST && !strstr(value, "cuda"))
        return ep_fail(session->ort, ORT_INVALID_ARGUMENT,
                       "graphexec: %s keeps its tensors in CUDA's memory; for backends '%s' use "
                       "GraphexecHostExecutionProvider",
                       session->name, value);
    session->options.backends = value;
    return NULL;
}

static OrtStatus *set_device(ep_session *session, int device) {
    if (session->gpu != EP_ON_HOST && device != session->gpu)
        return ep_fail(session->ort, ORT_INVALID_ARGUMENT,
                       "graphexec: device_id is %d, but the session was given the device of GPU %d",
                       device, session->gpu);
    session->options.cuda_device = device;
    return NULL;
}

static OrtStatus *set_option(ep_session *session, const char *key, const char *value) {
    static const char *const precisions[] = {"model", "tf32", "fp16", "bf16", NULL};
    static const char *const modes[] = {"auto", "eager", "capture", NULL};
    static const char *const flags[] = {"0", "1", NULL};
    const OrtApi *ort = session->ort;
    int number = 0;
    if (strcmp(key, "backends") == 0)
        return set_backends(session, value);
    if (strcmp(key, "cache_folder") == 0) {
        session->options.cache_folder = value;
    } else if (strcmp(key, "precision") == 0) {
        EP_TRY(choose(ort, key, value, precisions, "model, tf32, fp16, bf16", &number));
        session->options.precision = (gx_precision)number;
    } else if (strcmp(key, "mode") == 0) {
        EP_TRY(choose(ort, key, value, modes, "auto, eager, capture", &number));
        session->options.mode = (gx_mode)number;
    } else if (strcmp(key, "threads") == 0) {
        EP_TRY(read_count(ort, key, value, &number));
        session->options.threads = (size_t)number;
    } else if (strcmp(key, "waits_for_kernels") == 0) {
        EP_TRY(choose(ort, key, value, flags, "0, 1", &number));
        session->options.waits_for_kernels = number;
    } else if (strcmp(key, "device_id") == 0) {
        EP_TRY(read_count(ort, key, value, &number));
        return set_device(session, number);
    } else {
        return ep_fail(ort, ORT_INVALID_ARGUMENT,
                       "graphexec: there is no provider option '%s'; there are backends, "
                       "cache_folder, device_id, mode, precision, threads and waits_for_kernels",
                       key);
    }
    return NULL;
}

/* NULL for an entry that is not this provider's. */
static const char *own_key(const char *entry, const char *provider) {
    static const char start[] = "ep.";
    if (strncmp(entry, start, strlen(start)) != 0)
        return NULL;
    entry += strlen(start);
    size_t length = strlen(provider);
    return strncasecmp(entry, provider, length) == 0 && entry[length] == '.' ? entry + length + 1
                                                                             : NULL;
}

OrtStatus *ep_read_options(ep_session *session, const OrtSessionOptions *given) {
    const char *const *entries = NULL;
    const char *const *values = NULL;
    size_t count = 0;
    EP_TRY(session->ort->GetSessionOptionsConfigEntries(given, &session->settings));
    session->ort->GetKeyValuePairs(session->settings, &entries, &values, &count);
    for (size_t index = 0; index < count; index++) {
        const char *key = own_key(entries[index], session->name);
        if (key)
            EP_TRY(set_option(session, key, values[index]));
    }
    return NULL;
}
