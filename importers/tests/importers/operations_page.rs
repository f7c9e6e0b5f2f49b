//! Generates the table in `docs/operations.md`. To rewrite it, run this test with `UPDATE_DOCS=1`.

use std::collections::BTreeMap;
use std::fs;

use burst_importers::{onnx_operations, tflite_operations};
use burst_model::nnapi::OperationType;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/operations.md");
const HEADER: &str = "| ONNX | TFLite | NNAPI |\n|---|---|---|\n";

/// Names that share a row although they are spelled differently. The first places the row.
const SYNONYMS: &str = "
    And LOGICAL_AND, AveragePool AVERAGE_POOL_2D QLinearAveragePool,
    Cast CastLike, Clip RELU6 RELU1 RELU_N1_TO_1 RELU_0_TO_1,
    Concat CONCATENATION QLinearConcat, ConstantOfShape FILL ZEROS_LIKE,
    Conv CONV_2D CONV_3D DEPTHWISE_CONV_2D GROUPED_CONV_2D ConvInteger QLinearConv,
    ConvTranspose TRANSPOSE_CONV TRANSPOSE_CONV_2D, DequantizeLinear DEQUANTIZE,
    DETECTION_POSTPROCESSING TFLite_Detection_PostProcess, Expand BROADCAST_TO,
    Gather EMBEDDING_LOOKUP, Gemm FULLY_CONNECTED QGemm, GlobalAveragePool QLinearGlobalAveragePool,
    GreaterOrEqual GREATER_EQUAL, LessOrEqual LESS_EQUAL, LeakyRelu QLinearLeakyRelu,
    Loop WHILE, LpNormalization L2_NORMALIZATION, LpPool L2_POOL_2D, LRN LOCAL_RESPONSE_NORMALIZATION,
    LSTM UNIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_LSTM QUANTIZED_LSTM QUANTIZED_16BIT_LSTM,
    MatMul BATCH_MATMUL MatMulInteger QLinearMatMul, Max MAXIMUM, MaxPool MAX_POOL_2D, Min MINIMUM,
    Mod FLOOR_MOD, Add QLinearAdd, Mul QLinearMul, MULTINOMIAL RANDOM_MULTINOMIAL, NonZero WHERE,
    Not LOGICAL_NOT, Or LOGICAL_OR, Pad PADV2 PAD_V2 MIRROR_PAD, QuantizeLinear QUANTIZE,
    ReduceMean MEAN, ReduceSum SUM, Resize Upsample RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR,
    REVERSE REVERSE_V2, RNN UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_RNN,
    BitShift RIGHT_SHIFT, ScatterElements Scatter, Sigmoid LOGISTIC QLinearSigmoid,
    Slice STRIDED_SLICE, Softmax QLinearSoftmax, Split SPLIT_V UNPACK, Sum ADD_N, TopK TOPK_V2,
    Unsqueeze EXPAND_DIMS, Where SELECT SELECT_V2,
    VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE CALL_ONCE";

fn row_of(name: &str) -> String {
    let name = name.rsplit('.').next().unwrap();
    let groups = SYNONYMS.split(',').map(|group| group.split_whitespace().collect::<Vec<_>>());
    let first = groups.filter(|group| group.contains(&name)).map(|group| group[0]).next();
    first.unwrap_or(name).replace('_', "").to_lowercase()
}

fn table() -> String {
    let nnapi = OperationType::all().filter_map(OperationType::name);
    let formats: [Vec<&str>; 3] =
        [onnx_operations().collect(), tflite_operations().collect(), nnapi.collect()];
    let mut rows: BTreeMap<String, [Vec<&str>; 3]> = BTreeMap::new();
    for (column, names) in formats.into_iter().enumerate() {
        names.into_iter().for_each(|name| rows.entry(row_of(name)).or_default()[column].push(name));
    }
    let line = |cells: [Vec<&str>; 3]| {
        format!("| {} |\n", cells.map(|names| names.join(", ")).join(" | "))
    };
    rows.into_values().map(line).collect()
}

#[test]
fn the_table_of_operations_is_current() {
    let page = fs::read_to_string(PAGE).unwrap();
    let (text, written) = page.split_once(HEADER).unwrap();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return fs::write(PAGE, [text, HEADER, &table()].concat()).unwrap();
    }
    assert!(written == table(), "docs/operations.md is stale: run this test with UPDATE_DOCS=1");
}
