/* The attributes of the operators of ai.onnx.ml. */
#include "ir/schemas/schema.h"

static const gx_schema schemas[] = {
    {"Binarizer", "threshold:float"},
    {"CastMap", "cast_to:string map_form:string max_map:int"},
    {"CategoryMapper",
     "cats_int64s:ints cats_strings:strings default_int64:int default_string:string"},
    {"DictVectorizer", "int64_vocabulary:ints string_vocabulary:strings"},
    {"FeatureVectorizer", "inputdimensions:ints"},
    {"Imputer", "imputed_value_floats:floats imputed_value_int64s:ints replaced_value_float:float "
                "replaced_value_int64:int"},
    {"LabelEncoder",
     "classes_strings:strings@-1 default_float:float@2- default_int64:int default_string:string "
     "default_tensor:tensor@4- keys_floats:floats@2- keys_int64s:ints@2- keys_strings:strings@2- "
     "keys_tensor:tensor@4- values_floats:floats@2- values_int64s:ints@2- "
     "values_strings:strings@2- values_tensor:tensor@4-"},
    {"LinearClassifier", "classlabels_ints:ints classlabels_strings:strings coefficients:floats! "
                         "intercepts:floats multi_class:int post_transform:string"},
    {"LinearRegressor", "coefficients:floats intercepts:floats post_transform:string targets:int"},
    {"Normalizer", "norm:string"},
    {"OneHotEncoder", "cats_int64s:ints cats_strings:strings zeros:int"},
    {"SVMClassifier", "classlabels_ints:ints classlabels_strings:strings coefficients:floats "
                      "kernel_params:floats kernel_type:string post_transform:string prob_a:floats "
                      "prob_b:floats rho:floats support_vectors:floats vectors_per_class:ints"},
    {"SVMRegressor", "coefficients:floats kernel_params:floats kernel_type:string n_supports:int "
                     "one_class:int post_transform:string rho:floats support_vectors:floats"},
    {"Scaler", "offset:floats scale:floats"},
    {"TreeEnsemble",
     "aggregate_function:int leaf_targetids:ints! leaf_weights:tensor! membership_values:tensor "
     "n_targets:int nodes_falseleafs:ints! nodes_falsenodeids:ints! nodes_featureids:ints! "
     "nodes_hitrates:tensor nodes_missing_value_tracks_true:ints nodes_modes:tensor! "
     "nodes_splits:tensor! nodes_trueleafs:ints! nodes_truenodeids:ints! post_transform:int "
     "tree_roots:ints!"},
    {"TreeEnsembleClassifier",
     "base_values:floats base_values_as_tensor:tensor@3- class_ids:ints class_nodeids:ints "
     "class_treeids:ints class_weights:floats class_weights_as_tensor:tensor@3- "
     "classlabels_int64s:ints classlabels_strings:strings nodes_falsenodeids:ints "
     "nodes_featureids:ints nodes_hitrates:floats nodes_hitrates_as_tensor:tensor@3- "
     "nodes_missing_value_tracks_true:ints nodes_modes:strings nodes_nodeids:ints "
     "nodes_treeids:ints nodes_truenodeids:ints nodes_values:floats "
     "nodes_values_as_tensor:tensor@3- post_transform:string"},
    {"TreeEnsembleRegressor",
     "aggregate_function:string base_values:floats base_values_as_tensor:tensor@3- n_targets:int "
     "nodes_falsenodeids:ints nodes_featureids:ints nodes_hitrates:floats "
     "nodes_hitrates_as_tensor:tensor@3- nodes_missing_value_tracks_true:ints nodes_modes:strings "
     "nodes_nodeids:ints nodes_treeids:ints nodes_truenodeids:ints nodes_values:floats "
     "nodes_values_as_tensor:tensor@3- post_transform:string target_ids:ints target_nodeids:ints "
     "target_treeids:ints target_weights:floats target_weights_as_tensor:tensor@3-"},
    {"ZipMap", "classlabels_int64s:ints classlabels_strings:strings"},
};

const gx_schema_table gx_schemas_ml = {"ai.onnx.ml", schemas, GX_COUNT(schemas)};
