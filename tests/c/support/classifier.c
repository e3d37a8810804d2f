#include "tests/c/support/classifier.h"

static void sketch_word_counts(gx_sketch *sketch) {
    gx_sketch_node(sketch, "StringNormalizer", "texts", "lowered");
    gx_sketch_string(sketch, "case_change_action", "LOWER");
    gx_sketch_node(sketch, "com.microsoft:Tokenizer", "lowered", "words");
    gx_sketch_string(sketch, "tokenexp", "[a-z]+");
    gx_sketch_string(sketch, "pad_value", "#");
    gx_sketch_int(sketch, "mark", 0);
    gx_sketch_int(sketch, "mincharnum", 1);
    gx_sketch_node(sketch, "TfIdfVectorizer", "words", "counts");
    gx_sketch_string(sketch, "mode", "TF");
    gx_sketch_strings(sketch, "pool_strings", "bad,good");
    gx_sketch_ints(sketch, "ngram_counts", "0");
    gx_sketch_ints(sketch, "ngram_indexes", "0,1");
    gx_sketch_int(sketch, "min_gram_length", 1);
    gx_sketch_int(sketch, "max_gram_length", 1);
    gx_sketch_int(sketch, "max_skip_count", 0);
}

void gx_sketch_text_classifier(gx_sketch *sketch) {
    gx_sketch_input(sketch, "texts", GX_STRING, "n");
    sketch_word_counts(sketch);
    gx_sketch_node(sketch, "Neg", "counts", "features");
    gx_sketch_node(sketch, "ai.onnx.ml:TreeEnsembleClassifier", "features", "labels,scores");
    gx_sketch_ints(sketch, "classlabels_int64s", "4,9");
    gx_sketch_ints(sketch, "nodes_treeids", "0,0,0");
    gx_sketch_ints(sketch, "nodes_nodeids", "0,1,2");
    gx_sketch_strings(sketch, "nodes_modes", "BRANCH_LT,LEAF,LEAF");
    gx_sketch_ints(sketch, "nodes_featureids", "1,0,0");
    gx_sketch_floats(sketch, "nodes_values", "-1,0,0");
    gx_sketch_ints(sketch, "nodes_truenodeids", "1,0,0");
    gx_sketch_ints(sketch, "nodes_falsenodeids", "2,0,0");
    gx_sketch_ints(sketch, "class_treeids", "0,0");
    gx_sketch_ints(sketch, "class_nodeids", "1,2");
    gx_sketch_ints(sketch, "class_ids", "1,0");
    gx_sketch_floats(sketch, "class_weights", "1,1");
    gx_sketch_output(sketch, "labels", GX_I64);
    gx_sketch_output(sketch, "scores", GX_F32);
}

gx_tensor gx_test_texts(size_t count) {
    static const gx_string texts[] = {{"Good, so GOOD", 13}, {"\xc3\x89 good bad", 11}, {"", 0}};
    static const int64_t counts[] = {0, 1, 2, 3};
    return (gx_tensor){GX_STRING, GX_MEMORY_HOST, 1, &counts[count], (void *)texts};
}
