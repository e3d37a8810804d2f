#include "tests/c/support/encoder.h"

#include <string.h>

enum {
    VOCABULARY = 100
};

typedef struct writer {
    gx_test *test;
    int values;
} writer;

static const char *new_name(writer *out) {
    return gx_arena_printf(&out->test->arena, "v%d", out->values++);
}

static GX_PRINTF(3, 4) const char *apply(writer *out, const char *op, const char *inputs, ...) {
    va_list arguments;
    va_start(arguments, inputs);
    const char *names = gx_arena_vprintf(&out->test->arena, inputs, arguments);
    va_end(arguments);
    const char *result = new_name(out);
    gx_sketch_node(out->test->sketch, op, names, result);
    return result;
}

static const char *weight(writer *out, const char *shape) {
    const char *name = new_name(out);
    gx_sketch_constant(out->test->sketch, name, gx_test_noise(out->test, shape));
    return name;
}

static const char *linear(writer *out, const char *input, const char *shape) {
    const char *product = apply(out, "MatMul", "%s,%s", input, weight(out, shape));
    return apply(out, "Add", "%s,%s", product, weight(out, strchr(shape, ',') + 1));
}

static const char *add_and_norm(writer *out, const char *left, const char *right) {
    const char *sum = apply(out, "Add", "%s,%s", left, right);
    const char *scale = weight(out, "32");
    return apply(out, "LayerNormalization", "%s,%s,%s", sum, scale, weight(out, "32"));
}

static const char *transpose(writer *out, const char *input, const char *order) {
    const char *result = apply(out, "Transpose", "%s", input);
    gx_sketch_ints(out->test->sketch, "perm", order);
    return result;
}

static const char *heads(writer *out, const char *input, const char *order) {
    return transpose(out, apply(out, "Reshape", "%s,split", linear(out, input, "32,32")), order);
}

static const char *attend(writer *out, const char *input, const char *bias) {
    const char *queries = heads(out, input, "0,2,1,3");
    const char *keys = heads(out, input, "0,2,3,1");
    const char *values = heads(out, input, "0,2,1,3");
    const char *scores = apply(out, "Div", "%s,four", apply(out, "MatMul", "%s,%s", queries, keys));
    const char *weights = apply(out, "Softmax", "%s", apply(out, "Add", "%s,%s", scores, bias));
    const char *mixed = transpose(out, apply(out, "MatMul", "%s,%s", weights, values), "0,2,1,3");
    return linear(out, apply(out, "Reshape", "%s,merged", mixed), "32,32");
}

static const char *feed_forward(writer *out, const char *input) {
    const char *wide = linear(out, input, "32,64");
    const char *erf = apply(out, "Erf", "%s", apply(out, "Div", "%s,root_two", wide));
    const char *gated = apply(out, "Mul", "%s,%s", wide, apply(out, "Add", "%s,one", erf));
    return linear(out, apply(out, "Mul", "%s,half", gated), "64,32");
}

static void sketch_constants(gx_test *test) {
    gx_test_constant(test, "half", GX_F32, "", "0.5");
    gx_test_constant(test, "one", GX_F32, "", "1");
    gx_test_constant(test, "root_two", GX_F32, "", "1.4142135");
    gx_test_constant(test, "four", GX_F32, "", "4");
    gx_test_constant(test, "masked", GX_F32, "", "-10000");
    gx_test_constant(test, "first", GX_I64, "1", "0");
    gx_test_constant(test, "second", GX_I64, "1", "1");
    gx_test_constant(test, "middle", GX_I64, "2", "1,2");
    gx_test_constant(test, "head_shape", GX_I64, "2", "2,16");
    gx_test_constant(test, "width", GX_I64, "1", "32");
}

static void sketch_shapes(gx_sketch *sketch) {
    gx_sketch_node(sketch, "Shape", "input_ids", "shape");
    gx_sketch_node(sketch, "Gather", "shape,second", "length");
    gx_sketch_node(sketch, "Concat", "shape,head_shape", "split");
    gx_sketch_int(sketch, "axis", 0);
    gx_sketch_node(sketch, "Concat", "shape,width", "merged");
    gx_sketch_int(sketch, "axis", 0);
}

void gx_test_sketch_encoder(gx_test *test, int layers) {
    gx_sketch *sketch = test->sketch;
    gx_sketch_input(sketch, "input_ids", GX_I64, "batch,sequence");
    gx_sketch_input(sketch, "attention_mask", GX_I64, "batch,sequence");
    sketch_constants(test);
    sketch_shapes(sketch);

    writer out = {test};
    const char *mask = apply(&out, "Cast", "%s", apply(&out, "Unsqueeze", "attention_mask,middle"));
    gx_sketch_int(sketch, "to", GX_F32);
    const char *bias = apply(&out, "Mul", "%s,masked", apply(&out, "Sub", "one,%s", mask));
    const char *words = apply(&out, "Gather", "%s,input_ids", weight(&out, "100,32"));
    const char *places = apply(&out, "Slice", "%s,first,length", weight(&out, "512,32"));
    const char *hidden = add_and_norm(&out, words, places);
    for (int layer = 0; layer < layers; layer++) {
        hidden = add_and_norm(&out, attend(&out, hidden, bias), hidden);
        hidden = add_and_norm(&out, feed_forward(&out, hidden), hidden);
    }
    gx_sketch_output(sketch, hidden, GX_F32);
}

gx_sentence *gx_test_sentence(gx_test *test) {
    gx_sentence *sentence = GX_NEW(&test->arena, gx_sentence);
    *sentence = (gx_sentence){{1, GX_LONGEST_SEQUENCE}, gx_model_input_count(test->model)};
    assert_in_range(sentence->count, 1, GX_COUNT(sentence->tensors));
    for (size_t input = 0; input < sentence->count; input++) {
        const gx_port *port = gx_model_input(test->model, input);
        gx_tensor *tensor = &sentence->tensors[input];
        *tensor = gx_test_zeros(test, port->type, 2, sentence->shape);
        tensor->shape = sentence->shape;
        bool is_tokens = strcmp(port->name, "input_ids") == 0;
        bool is_mask = strcmp(port->name, "attention_mask") == 0;
        for (int64_t place = 0; place < GX_LONGEST_SEQUENCE; place++)
            gx_element_set_integer(port->type, tensor->data, place,
                                   is_tokens ? place * 7 % VOCABULARY : is_mask);
    }
    return sentence;
}

gx_status gx_test_bind_sentence(gx_test *test, gx_sentence *sentence, int64_t length) {
    sentence->shape[1] = length;
    for (size_t input = 0; input < sentence->count; input++)
        GX_TRY(gx_executor_set_input(test->executor, gx_model_input(test->model, input)->name,
                                     &sentence->tensors[input], &test->error));
    return GX_OK;
}
