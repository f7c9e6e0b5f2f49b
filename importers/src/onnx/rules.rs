//! The supported operators, and how each is lowered.

use burst_model::op::{Binary, Compare, Reduce, Unary};
use burst_model::{Op, ValueId};

use self::Rule::{Broadcasts, Direct, Many, Map, One, Quantized, Reduces, Stored};
use super::layout::Laid;
use super::node::Node;
use super::quantization::Form;
use super::reduction::Term;
use super::{
    attention, control, convolution, elementwise, indexing, loss, matmul, normalization,
    quantization, recurrent, reduction, resize, shapes,
};
use crate::error::Result;

#[derive(Clone)]
pub enum Rule {
    /// One element-wise node on the same inputs.
    Broadcasts(Op),
    /// One node on the same inputs, in ONNX's order of axes.
    Direct(Op),
    /// See [`reduction::reduce`].
    Reduces(Term, Reduce, Option<Unary>),
    /// A function of each element of the first input.
    Map(fn(&mut Node, ValueId) -> Result<ValueId>),
    /// One result, in ONNX's order of axes.
    One(fn(&mut Node) -> Result<ValueId>),
    /// One result, in any order of axes.
    Stored(fn(&mut Node) -> Result<Laid>),
    Many(fn(&mut Node) -> Result<Vec<Laid>>),
    /// The named operator between conversions.
    Quantized(&'static str, fn(&Node) -> Result<Form>),
}

impl Rule {
    pub fn lower(self, n: &mut Node) -> Result<Vec<Laid>> {
        Ok(vec![match self {
            Broadcasts(op) => elementwise::on_all(n, op)?,
            Direct(op) => indexing::direct(n, op)?.into(),
            Reduces(term, kind, after) => reduction::reduce(n, term, kind, after)?,
            Map(function) => {
                let x = n.laid(0)?;
                x.with(function(n, x.id)?)
            }
            One(lower) => lower(n)?.into(),
            Stored(lower) => lower(n)?,
            Many(lower) => return lower(n),
            Quantized(name, form) => {
                let (form, rule) = (form(n)?, find(name)?);
                quantization::between_conversions(n, form, |n| Ok(rule.lower(n)?.swap_remove(0)))?
            }
        }])
    }
}

pub fn find(name: &str) -> Result<Rule> {
    let rule = RULES.iter().find(|rule| rule.0 == name);
    rule.map(|rule| rule.1.clone()).ok_or_else(|| unsupported!("not implemented"))
}

const fn unary(function: Unary) -> Rule {
    Broadcasts(Op::Unary(function))
}

const fn binary(function: Binary) -> Rule {
    Broadcasts(Op::Binary(function))
}

const fn compare(test: Compare) -> Rule {
    Broadcasts(Op::Compare(test))
}

#[rustfmt::skip]
pub static RULES: &[(&str, Rule)] = &[
    ("Abs", unary(Unary::Abs)),
    ("Acos", unary(Unary::Acos)),
    ("Acosh", unary(Unary::Acosh)),
    ("Add", binary(Binary::Add)),
    ("And", binary(Binary::And)),
    ("ArgMax", Stored(|n| reduction::arg_extreme(n, true))),
    ("ArgMin", Stored(|n| reduction::arg_extreme(n, false))),
    ("Asin", unary(Unary::Asin)),
    ("Asinh", unary(Unary::Asinh)),
    ("Atan", unary(Unary::Atan)),
    ("Atanh", unary(Unary::Atanh)),
    ("Attention", Many(attention::attention)),
    ("AveragePool", Stored(convolution::average_pool)),
    ("BatchNormalization", Stored(normalization::batch)),
    ("BitShift", Stored(elementwise::bit_shift)),
    ("BitwiseAnd", binary(Binary::And)),
    ("BitwiseNot", unary(Unary::Not)),
    ("BitwiseOr", binary(Binary::Or)),
    ("BitwiseXor", binary(Binary::Xor)),
    ("Cast", Map(elementwise::cast)),
    ("CastLike", Map(elementwise::cast)),
    ("Ceil", unary(Unary::Ceil)),
    ("Celu", Map(elementwise::celu)),
    ("CenterCropPad", One(shapes::center_crop_pad)),
    ("Clip", Stored(elementwise::clip)),
    ("Compress", One(indexing::compress)),
    ("Concat", Stored(shapes::concat)),
    ("Constant", One(shapes::constant)),
    ("ConstantOfShape", One(shapes::constant_of_shape)),
    ("Conv", Stored(convolution::conv)),
    ("ConvInteger", Stored(quantization::conv_integer)),
    ("ConvTranspose", Stored(convolution::conv_transpose)),
    ("Cos", unary(Unary::Cos)),
    ("Cosh", unary(Unary::Cosh)),
    ("CumProd", One(|n| reduction::cumulate(n, true))),
    ("CumSum", One(|n| reduction::cumulate(n, false))),
    ("DepthToSpace", Stored(|n| shapes::blocks(n, true))),
    ("DequantizeLinear", Stored(quantization::dequantize_linear)),
    ("Div", binary(Binary::Div)),
    ("Dropout", Many(elementwise::dropout)),
    ("DynamicQuantizeLinear", Many(quantization::dynamic_quantize_linear)),
    ("Elu", Map(elementwise::elu)),
    ("Equal", compare(Compare::Equal)),
    ("Erf", unary(Unary::Erf)),
    ("Exp", unary(Unary::Exp)),
    ("Expand", Direct(Op::Broadcast)),
    ("Expm1", unary(Unary::Expm1)),
    ("EyeLike", One(indexing::eye_like)),
    ("Flatten", One(shapes::flatten)),
    ("Floor", unary(Unary::Floor)),
    ("GRU", Many(recurrent::gru)),
    ("Gather", One(indexing::gather)),
    ("GatherElements", One(indexing::gather_elements)),
    ("GatherND", One(indexing::gather_nd)),
    ("GeGLU", Stored(|n| elementwise::gated(n, elementwise::gelu))),
    ("Gelu", Map(elementwise::gelu)),
    ("Gemm", One(matmul::gemm)),
    ("GlobalAveragePool", Stored(|n| convolution::global_pool(n, Reduce::Mean))),
    ("GlobalLpPool", Stored(convolution::global_lp_pool)),
    ("GlobalMaxPool", Stored(|n| convolution::global_pool(n, Reduce::Max))),
    ("Greater", compare(Compare::Greater)),
    ("GreaterOrEqual", compare(Compare::GreaterEqual)),
    ("GroupNormalization", One(normalization::group)),
    ("HardSigmoid", Map(elementwise::hard_sigmoid)),
    ("HardSwish", unary(Unary::HardSwish)),
    ("Hardmax", Stored(normalization::hardmax)),
    ("Identity", Stored(|n| n.moved(0))),
    ("If", Many(control::branch)),
    ("InstanceNormalization", Stored(normalization::instance)),
    ("IsInf", Map(elementwise::is_inf)),
    ("IsNaN", Map(elementwise::is_nan)),
    ("LRN", Stored(normalization::local_response)),
    ("LSTM", Many(recurrent::lstm)),
    ("LayerNormalization", Many(|n| normalization::layer(n, true))),
    ("LeakyRelu", Map(elementwise::leaky_relu)),
    ("Less", compare(Compare::Less)),
    ("LessOrEqual", compare(Compare::LessEqual)),
    ("Log", unary(Unary::Log)),
    ("Log1p", unary(Unary::Log1p)),
    ("LogSoftmax", Stored(|n| normalization::softmax(n, true))),
    ("Loop", Many(control::general_loop)),
    ("LpNormalization", Stored(normalization::lp)),
    ("LpPool", Stored(convolution::lp_pool)),
    ("MatMul", One(matmul::matmul)),
    ("MatMulInteger", One(quantization::matmul_integer)),
    ("Max", Stored(|n| elementwise::variadic(n, Binary::Max))),
    ("MaxPool", Many(convolution::max_pool)),
    ("MaxUnpool", One(convolution::max_unpool)),
    ("Mean", Stored(elementwise::mean)),
    ("MeanVarianceNormalization", Stored(normalization::mean_variance)),
    ("Min", Stored(|n| elementwise::variadic(n, Binary::Min))),
    ("Mish", Map(elementwise::mish)),
    ("Mod", Stored(elementwise::modulo)),
    ("Mul", binary(Binary::Mul)),
    ("Neg", unary(Unary::Neg)),
    ("NegativeLogLikelihoodLoss", One(|n| n.operand(0).and_then(|x| loss::negative_likelihood(n, x)))),
    ("NonMaxSuppression", One(indexing::non_max_suppression)),
    ("NonZero", Direct(Op::NonZero)),
    ("Not", unary(Unary::Not)),
    ("OneHot", One(indexing::one_hot)),
    ("Or", binary(Binary::Or)),
    ("PRelu", binary(Binary::Prelu)),
    ("Pad", Stored(shapes::pad)),
    ("Pow", Stored(elementwise::pow)),
    ("QLinearConv", Quantized("Conv", |_| Ok(Form { data: vec![(0, 1), (3, 0)], bias: Some(8), output: 6 }))),
    ("QLinearMatMul", Quantized("MatMul", |_| Ok(Form { data: vec![(0, -2), (3, -1)], bias: None, output: 6 }))),
    ("QuantizeLinear", Stored(quantization::quantize_linear)),
    ("RMSNormalization", Many(|n| normalization::layer(n, false))),
    ("RNN", Many(recurrent::rnn)),
    ("Range", Direct(Op::Range)),
    ("Reciprocal", unary(Unary::Reciprocal)),
    ("ReduceL1", Reduces(Term::Magnitude, Reduce::Sum, None)),
    ("ReduceL2", Reduces(Term::Square, Reduce::Sum, Some(Unary::Sqrt))),
    ("ReduceLogSum", Reduces(Term::Itself, Reduce::Sum, Some(Unary::Log))),
    ("ReduceLogSumExp", Reduces(Term::Itself, Reduce::LogSumExp, None)),
    ("ReduceMax", Reduces(Term::Itself, Reduce::Max, None)),
    ("ReduceMean", Reduces(Term::Itself, Reduce::Mean, None)),
    ("ReduceMin", Reduces(Term::Itself, Reduce::Min, None)),
    ("ReduceProd", Reduces(Term::Itself, Reduce::Product, None)),
    ("ReduceSum", Reduces(Term::Itself, Reduce::Sum, None)),
    ("ReduceSumSquare", Reduces(Term::Square, Reduce::Sum, None)),
    ("Relu", unary(Unary::RELU)),
    ("Reshape", One(shapes::reshape)),
    ("Resize", Stored(resize::resize)),
    ("ReverseSequence", One(indexing::reverse_sequence)),
    ("RotaryEmbedding", One(attention::rotary_embedding)),
    ("Round", unary(Unary::Round)),
    ("Scan", Many(control::scan)),
    ("Scatter", One(indexing::scatter_elements)),
    ("ScatterElements", One(indexing::scatter_elements)),
    ("ScatterND", One(indexing::scatter_nd)),
    ("Selu", Map(elementwise::selu)),
    ("Shape", One(shapes::shape)),
    ("Shrink", Map(elementwise::shrink)),
    ("Sigmoid", unary(Unary::Sigmoid)),
    ("Sign", unary(Unary::Sign)),
    ("Sin", unary(Unary::Sin)),
    ("Sinh", unary(Unary::Sinh)),
    ("Size", One(shapes::count)),
    ("Slice", Stored(shapes::slice)),
    ("Softmax", Stored(|n| normalization::softmax(n, false))),
    ("SoftmaxCrossEntropyLoss", Many(loss::cross_entropy)),
    ("Softplus", unary(Unary::Softplus)),
    ("Softsign", unary(Unary::Softsign)),
    ("SpaceToDepth", Stored(|n| shapes::blocks(n, false))),
    ("Split", Many(shapes::split)),
    ("Sqrt", unary(Unary::Sqrt)),
    ("Squeeze", One(shapes::squeeze)),
    ("Sub", binary(Binary::Sub)),
    ("Sum", Stored(|n| elementwise::variadic(n, Binary::Add))),
    ("SwiGLU", Stored(|n| elementwise::gated(n, elementwise::swish))),
    ("Swish", Map(elementwise::swish)),
    ("Tan", unary(Unary::Tan)),
    ("Tanh", unary(Unary::Tanh)),
    ("TensorScatter", One(indexing::tensor_scatter)),
    ("ThresholdedRelu", Map(elementwise::thresholded_relu)),
    ("Tile", Direct(Op::Tile)),
    ("TopK", Many(reduction::top_k)),
    ("Transpose", Stored(shapes::transpose)),
    ("Trilu", One(indexing::triangle)),
    ("Unsqueeze", One(shapes::unsqueeze)),
    ("Upsample", Stored(resize::upsample)),
    ("Where", Broadcasts(Op::Select)),
    ("Xor", binary(Binary::Xor)),
    ("com.microsoft.QGemm", Quantized("Gemm", Form::of_gemm)),
    ("com.microsoft.QLinearAdd", Quantized("Add", |_| Ok(Form::after(2)))),
    ("com.microsoft.QLinearAveragePool", Quantized("AveragePool", |_| Ok(Form::after(1)))),
    ("com.microsoft.QLinearConcat", Quantized("Concat", Form::of_concat)),
    ("com.microsoft.QLinearGlobalAveragePool", Quantized("GlobalAveragePool", |_| Ok(Form::after(1)))),
    ("com.microsoft.QLinearLeakyRelu", Quantized("LeakyRelu", |_| Ok(Form::after(1)))),
    ("com.microsoft.QLinearMul", Quantized("Mul", |_| Ok(Form::after(2)))),
    ("com.microsoft.QLinearSigmoid", Quantized("Sigmoid", |_| Ok(Form::after(1)))),
    ("com.microsoft.QLinearSoftmax", Quantized("Softmax", Form::of_softmax)),
];
