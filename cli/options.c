#include "cli/options.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *const command_names[] = {"exec",    "plan",    "check",    "bench",
                                            "tune",    "test",    "generate", "quantize",
                                            "compile", "devices", "help",     "version"};

/* Sets of commands. */
enum {
    EXEC = 1 << CLI_EXEC,
    PLAN = 1 << CLI_PLAN,
    CHECK = 1 << CLI_CHECK,
    BENCH = 1 << CLI_BENCH,
    TUNE = 1 << CLI_TUNE,
    TEST = 1 << CLI_TEST,
    GENERATE = 1 << CLI_GENERATE,
    QUANTIZE = 1 << CLI_QUANTIZE,
    COMPILE_MODEL = 1 << CLI_COMPILE,
    COMPILE_DECODER = 1 << (CLI_VERSION + 1), /* the same command */
    COMPILE = COMPILE_MODEL | COMPILE_DECODER,
    DECODING = GENERATE | COMPILE_DECODER,
    ONE_MODEL = EXEC | PLAN | CHECK | BENCH | TUNE,
    RUNNING = ONE_MODEL | TEST | GENERATE,
    ALL = 0xffff
};

typedef enum value_kind {
    SWITCH,
    TEXT,
    WORDS,
    PAIR,
    COUNT,
    POSITIVE,
    REAL,
    DEVICE,
    BYTES,
    SECONDS,
    MODE,
    PRECISION
} value_kind;

typedef struct flag {
    const char *name;
    char letter;
    const char *placeholder;
    value_kind kind;
    size_t offset; /* in cli_options */
    int commands;
    const char *help;
} flag;

#define AT(member) offsetof(cli_options, member)

static const flag flags[] = {
    {"input", 'i', "NAME=FILE", PAIR, AT(inputs), ONE_MODEL | COMPILE_MODEL,
     "an input, as .npy or .pb; those not given are generated"},
    {"dim", 0, "NAME=N", PAIR, AT(dims), ONE_MODEL | COMPILE,
     "an open size, by name or as INPUT:AXIS (1); compile: LOW:HIGH[:STEP]"},
    {"seed", 0, "N", COUNT, AT(seed), ONE_MODEL | GENERATE,
     "the seed of generated inputs (0) and of sampling (random)"},
    {"output", 'o', "DIR", TEXT, AT(output_folder),
     EXEC | TEST | CHECK | GENERATE | QUANTIZE | COMPILE,
     "write outputs, a reproducer, logits, a quantised model or kernels"},
    {"backends", 'b', "LIST", TEXT, AT(run.backends), RUNNING,
     "by preference, such as cuda,webgpu; cpu_ref is the implied last"},
    {"no-fallback", 0, "", SWITCH, AT(run.no_fallback), RUNNING | COMPILE,
     "refuse a node that would leave the first backend"},
    {"mode", 0, "MODE", MODE, AT(run.mode), RUNNING, "auto, eager or capture"},
    {"precision", 0, "P", PRECISION, AT(run.precision), RUNNING | COMPILE,
     "model, tf32, fp16 or bf16"},
    {"threads", 0, "N", POSITIVE, AT(run.threads), RUNNING | QUANTIZE | COMPILE,
     "the most host threads to use"},
    {"cache", 0, "DIR", TEXT, AT(run.cache_folder), RUNNING | COMPILE,
     "the folder for compiled kernels; '' for none"},
    {"kernels", 0, "FILE", TEXT, AT(run.kernel_file), (RUNNING & ~TUNE) | COMPILE,
     "take CUDA kernels from what gx compile wrote; compile: keep them too"},
    {"plugin", 0, "FILE", WORDS, AT(plugins), RUNNING | COMPILE,
     "load a plug-in, which is offered each node first"},
    {"device", 0, "N", DEVICE, AT(run.cuda_device), RUNNING, "the number of the CUDA GPU (0)"},
    {"memory-limit", 0, "BYTES", BYTES, AT(run.memory_limit), RUNNING,
     "the most to hold on the host and on each device, such as 512M"},
    {"time-limit", 0, "SECONDS", SECONDS, AT(run.time_limit_ms), RUNNING,
     "stop a run that takes longer"},
    {"poison", 0, "", SWITCH, AT(tools.poison), RUNNING,
     "fill device buffers with NaN and guard their ends"},
    {"target", 0, "ARCH", TEXT, AT(tools.target), PLAN | GENERATE | COMPILE,
     "plan, generate: only compile, for a GPU such as sm_90; compile: a list"},
    {"want", 0, "OUTPUT", WORDS, AT(wanted), COMPILE_MODEL,
     "compile: for runs that ask for just these outputs"},
    {"decoder", 0, "", SWITCH, AT(is_decoder), COMPILE_DECODER,
     "compile: for gx generate, with its options; implied by a folder"},
    {"logits", 0, "", SWITCH, AT(decoding.generation.wants_logits), COMPILE_DECODER,
     "compile: for a decoder that is asked for its logits"},
    {"html", 0, "FILE", TEXT, AT(page_file), PLAN,
     "plan: run and time the model too, and draw the plan on a page"},
    {"oracle", 0, "", SWITCH, AT(uses_oracle), EXEC | TEST,
     "exec, test: run the plain loops alone, with no planner"},
    {"host-io", 0, "", SWITCH, AT(has_host_io), BENCH,
     "bench: copy the inputs and outputs in each run"},
    {"profile", 0, "", SWITCH, AT(has_profile), BENCH | GENERATE,
     "bench, generate: also time each launch"},
    {"trace", 0, "FILE", TEXT, AT(trace_file), BENCH, "bench: write a trace that Perfetto opens"},
    {"runs", 0, "N", POSITIVE, AT(runs), BENCH | TUNE | GENERATE,
     "bench, tune: the timed runs; generate: repeat, and report medians"},
    {"jobs", 'j', "N", POSITIVE, AT(jobs), TEST, "test: the folders to run at once (1)"},
    {"timeout", 0, "SECONDS", POSITIVE, AT(timeout_s), TEST, "test: fail a slower folder"},
    {"rtol", 0, "X", REAL, AT(rtol), TEST, "test: the relative tolerance (1e-3)"},
    {"atol", 0, "X", REAL, AT(atol), TEST, "test: the absolute tolerance (1e-7)"},
    {"tokens", 0, "1,2,3", WORDS, AT(decoding.prompts), GENERATE,
     "generate: a prompt; give several for a batch"},
    {"source", 0, "FILE|1,2,3", WORDS, AT(decoding.sources), GENERATE,
     "generate: what the encoder reads, as .npy or token ids"},
    {"count", 'n', "N", POSITIVE, AT(decoding.generation.max_tokens), GENERATE,
     "generate: the most new tokens (the folder's, or 32)"},
    {"batch", 0, "N", POSITIVE, AT(decoding.batch), DECODING,
     "generate: repeat the prompts to fill N sequences"},
    {"temperature", 0, "X", REAL, AT(decoding.generation.temperature), DECODING,
     "generate: sample; 0 is greedy (the folder's)"},
    {"top-k", 0, "N", COUNT, AT(decoding.generation.top_k), DECODING,
     "generate: sample from the N likeliest tokens"},
    {"top-p", 0, "X", REAL, AT(decoding.generation.top_p), DECODING,
     "generate: sample from the fewest tokens whose odds reach X"},
    {"min-p", 0, "X", REAL, AT(decoding.generation.min_p), DECODING,
     "generate: sample from the tokens with X of the best one's odds"},
    {"repetition-penalty", 0, "X", REAL, AT(decoding.generation.repetition_penalty), DECODING,
     "generate: make the tokens so far less likely; 1 does not"},
    {"no-repeat-ngram-size", 0, "N", COUNT, AT(decoding.generation.no_repeat_ngram_size), DECODING,
     "generate: let no N tokens in a row come twice"},
    {"min-length", 0, "N", COUNT, AT(decoding.generation.min_length), DECODING,
     "generate: end no sequence before it has N tokens"},
    {"suppress-tokens", 0, "1,2,3", TEXT, AT(decoding.suppressed), DECODING,
     "generate: never choose these; '' for none"},
    {"bias", 0, "ID=X", PAIR, AT(decoding.biases), DECODING,
     "generate: add X to this token's logit; -inf bans it"},
    {"stop", 0, "1,2,3", WORDS, AT(decoding.stops), GENERATE,
     "generate: end a sequence after these tokens in a row"},
    {"logprobs", 0, "N", POSITIVE, AT(decoding.generation.top_logprobs), DECODING,
     "generate: give the log-probabilities of the N likeliest tokens"},
    {"ignore-settings", 0, "", SWITCH, AT(decoding.decoder.ignores_settings), DECODING,
     "generate: take no generation setting from the model's folder"},
    {"ignore-eos", 0, "", SWITCH, AT(decoding.generation.ignores_end), GENERATE,
     "generate: go on past an end-of-sequence token"},
    {"force", 0, "1,2,3", TEXT, AT(decoding.forced), GENERATE,
     "generate: feed these in place of the first tokens chosen"},
    {"context", 0, "N", POSITIVE, AT(decoding.decoder.context), DECODING,
     "generate: the most tokens in a sequence"},
    {"chunk", 0, "N", POSITIVE, AT(decoding.decoder.chunk), DECODING,
     "generate: the most prompt tokens in one run (512)"},
    {"kv-cache", 0, "KIND", TEXT, AT(decoding.decoder.kv_cache), DECODING,
     "generate: contiguous, paged, tiered[-int8|-int4] or basis"},
    {"kv-page", 0, "N", POSITIVE, AT(decoding.decoder.kv_page), DECODING,
     "generate: the tokens in a page of the cache (64)"},
    {"kv-hot", 0, "N", POSITIVE, AT(decoding.decoder.kv_hot), DECODING,
     "generate: the latest tokens that a tiered cache keeps exact (256)"},
    {"kv-pool", 0, "N", POSITIVE, AT(decoding.decoder.kv_pool), DECODING,
     "generate: the most tokens in the pages of all sequences"},
    {"format", 0, "F", TEXT, AT(quantizing.format), QUANTIZE,
     "quantize: int4, int8, nf4, fp4 or q4_k"},
    {"block-size", 0, "N", POSITIVE, AT(quantizing.block_size), QUANTIZE,
     "quantize: the weights that share a scale (32; 64 for nf4 and fp4)"},
    {"keep", 0, "TEXT", WORDS, AT(quantizing.kept), QUANTIZE,
     "quantize: leave the weights and nodes whose names contain this"},
    {"external-data", 0, "", SWITCH, AT(quantizing.has_external_data), QUANTIZE,
     "quantize: write the weights to a file of their own, as past 2 GB"},
    {"json", 0, "", SWITCH, AT(is_json), ALL, "print one JSON object and nothing else"},
};

void cli_print_help(void) {
    puts("gx runs ONNX models on CUDA, WebGPU or the CPU.\n\n"
         "Usage:\n"
         "  gx [exec] MODEL    run the model and summarise its outputs\n"
         "  gx plan MODEL      say where each node runs and why, and what is fused and captured\n"
         "  gx check MODEL     compare with the oracle and name the first node that goes wrong\n"
         "  gx bench MODEL     time loading, the first run and warm runs\n"
         "  gx tune MODEL      time other configurations of its CUDA kernels, and keep the best\n"
         "  gx test DIR...     run folders in ONNX's test layout, searched recursively\n"
         "  gx generate MODEL  continue --tokens 1,2,3 with a language model, by -n tokens\n"
         "  gx quantize MODEL  write it to -o FILE with its weights in --format F\n"
         "  gx compile MODEL   write its CUDA kernels for --target sm_80,sm_90 to -o FILE\n"
         "  gx devices         list the backends, and how to get those that are missing\n"
         "  gx --help          show this; gx --version shows the version\n\n"
         "Options:");
    for (size_t index = 0; index < GX_COUNT(flags); index++) {
        const flag *option = &flags[index];
        int width = option->letter ? printf("  -%c, ", option->letter) : printf("      ");
        width += printf("--%s %s", option->name, option->placeholder);
        printf("%*s%s\n", width < 29 ? 31 - width : 2, "", option->help);
    }
    puts("\nExit status: 0 success; 1 a run, check or test failed; 2 bad usage, or a model or\n"
         "input that is refused.");
}

bool cli_read_count(const char *text, size_t *out) {
    char *end = NULL;
    errno = 0;
    *out = (size_t)strtoll(text, &end, 10);
    return isdigit((unsigned char)text[0]) && *end == '\0' && errno == 0;
}

static bool read_real(const char *text, double *out) {
    char *end = NULL;
    *out = strtod(text, &end);
    return end != text && *end == '\0' && isfinite(*out) && *out >= 0;
}

static bool read_device(const char *text, int *out) {
    size_t number = 0;
    bool fits = cli_read_count(text, &number) && number <= INT_MAX;
    *out = fits ? (int)number : 0;
    return fits;
}

/* A number above 0, in units of `scale`, rounded up. */
static bool read_amount(const char *text, const char *unit, double scale, uint64_t *out) {
    char *end = NULL;
    double amount = ceil(strtod(text, &end) * scale);
    bool fits = strcasecmp(end, unit) == 0 && amount > 0 && amount < 0x1p63;
    *out = fits ? (uint64_t)amount : 0;
    return fits;
}

static bool read_bytes(const char *text, uint64_t *out) {
    return read_amount(text, "", 1, out) || read_amount(text, "K", 0x1p10, out) ||
           read_amount(text, "M", 0x1p20, out) || read_amount(text, "G", 0x1p30, out);
}

/* -1 where it is none of them. */
static int find_word(const char *word, const char *const *choices, size_t count) {
    for (size_t index = 0; index < count; index++)
        if (strcmp(word, choices[index]) == 0)
            return (int)index;
    return -1;
}

/* NULL on success, else what the value should have been. */
static const char *store(gx_arena *arena, const flag *option, const char *value, cli_options *out) {
    static const char *const modes[] = {"auto", "eager", "capture"};
    static const char *const precisions[] = {"model", "tf32", "fp16", "bf16"};
    void *field = (char *)out + option->offset;
    int choice = 0;
    switch (option->kind) {
    case SWITCH:
        *(bool *)field = true;
        return value ? "no value" : NULL;
    case TEXT:
        *(const char **)field = value;
        return NULL;
    case WORDS:
    case PAIR:
        GX_PUSH(arena, *(cli_words *)field, value);
        return option->kind == WORDS || strchr(value, '=') ? NULL : option->placeholder;
    case COUNT:
        return cli_read_count(value, field) ? NULL : "a whole number";
    case POSITIVE:
        return cli_read_count(value, field) && *(size_t *)field > 0 ? NULL : "a number above 0";
    case REAL:
        return read_real(value, field) ? NULL : "a number of at least 0";
    case DEVICE:
        return read_device(value, field) ? NULL : "a whole number";
    case BYTES:
        return read_bytes(value, field) ? NULL : "a number above 0, which may end in K, M or G";
    case SECONDS:
        return read_amount(value, "", 1e3, field) ? NULL : "a number above 0";
    case MODE:
        choice = find_word(value, modes, GX_COUNT(modes));
        out->run.mode = choice < 0 ? GX_MODE_AUTO : (gx_mode)choice;
        break;
    case PRECISION:
        choice = find_word(value, precisions, GX_COUNT(precisions));
        out->run.precision = choice < 0 ? GX_PRECISION_MODEL : (gx_precision)choice;
        break;
    }
    return choice < 0 ? option->help : NULL;
}

/* `*value` is set where it is part of the word, as in --seed=1 or -j4. */
static const flag *find_flag(const char *word, const char **value) {
    for (size_t index = 0; index < GX_COUNT(flags); index++) {
        const flag *option = &flags[index];
        size_t length = strlen(option->name);
        if (word[1] == option->letter) {
            *value = word[2] ? word + 2 : NULL;
            return option;
        }
        if (word[1] == '-' && strncmp(word + 2, option->name, length) == 0 &&
            (word[2 + length] == '\0' || word[2 + length] == '=')) {
            *value = word[2 + length] ? word + 3 + length : NULL;
            return option;
        }
    }
    return NULL;
}

typedef struct parser {
    gx_arena *arena;
    char **next;
    char **end;
    bool is_used[GX_COUNT(flags)];
    cli_options *out;
    gx_error *error;
} parser;

static gx_status parse_flag(parser *at, const char *word) {
    const char *value = NULL;
    const flag *option = find_flag(word, &value);
    if (!option)
        return gx_fail(at->error, GX_INVALID_ARGUMENT, "unknown option '%s'; see gx --help", word);
    at->is_used[option - flags] = true;
    if (!value && option->kind != SWITCH) {
        if (at->next == at->end)
            return gx_fail(at->error, GX_INVALID_ARGUMENT, "%s needs %s", word,
                           option->placeholder);
        value = *at->next++;
    }
    const char *wanted = store(at->arena, option, value, at->out);
    if (wanted)
        return gx_fail(at->error, GX_INVALID_ARGUMENT, "--%s takes %s, not '%s'", option->name,
                       wanted, value);
    return GX_OK;
}

/* The first word names the command, or else it is the model to run. */
static gx_status take_command(cli_options *out, bool is_exec_link, gx_error *error) {
    if (out->paths.count == 0)
        return gx_fail(error, GX_INVALID_ARGUMENT, "give a model or a command; see gx --help");
    const char *word = out->paths.items[0];
    int command = is_exec_link ? -1 : find_word(word, command_names, GX_COUNT(command_names));
    if (command >= 0) {
        out->command = (cli_command)command;
        out->paths.items++;
        out->paths.count--;
    } else if (!is_exec_link && !strpbrk(word, "./") && access(word, F_OK) != 0) {
        return gx_fail(error, GX_INVALID_ARGUMENT,
                       "'%s' is neither a command nor a file; see gx --help", word);
    }
    return GX_OK;
}

static gx_status check_usage(const parser *at) {
    const cli_options *options = at->out;
    const char *name = command_names[options->command];
    bool compiles_decoder = options->command == CLI_COMPILE && options->is_decoder;
    int command = compiles_decoder ? COMPILE_DECODER : 1 << options->command;
    for (size_t index = 0; index < GX_COUNT(flags); index++)
        if (at->is_used[index] && !(flags[index].commands & command))
            return gx_fail(at->error, GX_INVALID_ARGUMENT, "gx %s does not take --%s%s", name,
                           flags[index].name,
                           (command & COMPILE) && (flags[index].commands & COMPILE)
                               ? (compiles_decoder ? " for a decoder" : " without --decoder")
                               : "");
    if ((command & (RUNNING | QUANTIZE | COMPILE)) && options->paths.count == 0)
        return gx_fail(at->error, GX_INVALID_ARGUMENT, "gx %s needs %s", name,
                       command == TEST ? "a folder" : "a model");
    size_t most = command & (ONE_MODEL | GENERATE | QUANTIZE | COMPILE) ? 1 : 0;
    if (command != TEST && options->command != CLI_HELP && options->paths.count > most)
        return gx_fail(at->error, GX_INVALID_ARGUMENT, "gx %s does not expect '%s'", name,
                       options->paths.items[most]);
    if (options->uses_oracle && options->run.backends &&
        strcmp(options->run.backends, "cpu_ref") != 0)
        return gx_fail(at->error, GX_INVALID_ARGUMENT, "--oracle uses no backend but cpu_ref");
    return GX_OK;
}

static unsigned given_settings(const parser *at) {
    static const struct {
        const char *flag;
        gx_setting setting;
    } settings[] = {{"temperature", GX_SETTING_TEMPERATURE},
                    {"top-k", GX_SETTING_TOP_K},
                    {"top-p", GX_SETTING_TOP_P},
                    {"min-p", GX_SETTING_MIN_P},
                    {"seed", GX_SETTING_SEED},
                    {"repetition-penalty", GX_SETTING_REPETITION_PENALTY},
                    {"no-repeat-ngram-size", GX_SETTING_NO_REPEAT_NGRAM_SIZE},
                    {"min-length", GX_SETTING_MIN_LENGTH},
                    {"suppress-tokens", GX_SETTING_SUPPRESSED}};
    unsigned given = 0;
    for (size_t index = 0; index < GX_COUNT(flags); index++)
        for (size_t row = 0; row < GX_COUNT(settings) && at->is_used[index]; row++)
            if (strcmp(flags[index].name, settings[row].flag) == 0)
                given |= settings[row].setting;
    return given;
}

gx_status cli_options_parse(gx_arena *arena, int count, char **words, cli_options *out,
                            gx_error *error) {
    *out = (cli_options){.run = {.size = sizeof out->run, .waits_for_kernels = true},
                         .jobs = 1,
                         .rtol = 1e-3,
                         .atol = 1e-7};
    out->is_json = find_word("--json", (const char *const *)words, (size_t)count) > 0;
    char **arguments = count > 0 ? words + 1 : words;
    parser at = {
        .arena = arena, .next = arguments, .end = words + count, .out = out, .error = error};
    bool takes_flags = true;
    while (at.next < at.end) {
        const char *word = *at.next++;
        if (!takes_flags || word[0] != '-' || word[1] == '\0') {
            GX_PUSH(arena, out->paths, word);
        } else if (strcmp(word, "--") == 0) {
            takes_flags = false;
        } else if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0) {
            out->command = CLI_HELP;
            return GX_OK;
        } else if (strcmp(word, "--version") == 0) {
            out->command = CLI_VERSION;
            return GX_OK;
        } else {
            GX_TRY(parse_flag(&at, word));
        }
    }
    out->decoding.generation.given = given_settings(&at);
    GX_PUSH(arena, out->plugins, NULL);
    out->tools.counts_work = out->has_profile || out->trace_file || out->page_file;
    GX_TRY(take_command(out, count > 0 && strcmp(basename(words[0]), "exec") == 0, error));
    struct stat found;
    out->is_decoder |=
        out->paths.count > 0 && stat(out->paths.items[0], &found) == 0 && S_ISDIR(found.st_mode);
    return check_usage(&at);
}
