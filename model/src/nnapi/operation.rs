//! The standard operations: their codes, names and signatures.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::signature::*;

/// An operation's NNAPI code. The constants are the standard ones; a vendor's has its
/// [`Extension`](super::Extension)'s prefix in the upper 16 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct OperationType(pub i32);

impl OperationType {
    /// The deprecated code of an operation that only one vendor knows.
    pub const OEM_OPERATION: Self = Self(10_000);

    /// Every standard operation, in the order of the codes.
    pub fn all() -> impl Iterator<Item = Self> {
        (0..).map(Self).take_while(|kind| kind.name().is_some())
    }

    /// NNAPI's name for a standard operation, such as `CONV_2D`.
    pub fn name(self) -> Option<&'static str> {
        self.describe().map(|(name, _)| name)
    }

    pub(super) fn signature(self) -> Option<Signature> {
        self.describe().map(|(_, signature)| signature)
    }
}

impl fmt::Display for OperationType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => f.pad(name),
            None => write!(f, "code {}", self.0),
        }
    }
}

macro_rules! operations {
    ($($code:literal $name:ident [$($types:ident),+] $($form:literal)+;)+) => {
        #[allow(missing_docs)]
        impl OperationType {
            $(pub const $name: Self = Self($code);)+

            fn describe(self) -> Option<(&'static str, Signature)> {
                match self {
                    $(Self::$name => Some((
                        stringify!($name),
                        Signature { types: &[$($types),+], forms: &[$($form),+] },
                    )),)+
                    _ => None,
                }
            }
        }
    };
}

// Code, name, main types and forms, in the notation of the `signature` module.
operations! {
    0 ADD [FLOAT, QUANT, INT] "TTi>T";
    1 AVERAGE_POOL_2D [FLOAT, QUANT] "T iiii ii ii i|b>S" "T i ii ii i|b>S";
    2 CONCATENATION [FLOAT, QUANT] "T*i>T";
    3 CONV_2D [FLOAT, QUANT] "TWA iiii ii i|b|ii>T" "TWA i ii i|b|ii>T";
    4 DEPTHWISE_CONV_2D [FLOAT, QUANT] "TWA iiii ii i i|b|ii>T" "TWA i ii i i|b|ii>T";
    5 DEPTH_TO_SPACE [FLOAT, QUANT] "Ti|b>S";
    6 DEQUANTIZE [QUANT, SYMM8, CHANNELS] "T>F";
    7 EMBEDDING_LOOKUP [FLOAT, QUANT, INT] "IT>S";
    8 FLOOR [FLOAT] "T>T";
    9 FULLY_CONNECTED [FLOAT, QUANT] "TTAi>T";
    10 HASHTABLE_LOOKUP [SINGLE, INT, UNSIGNED] "IIT>SU";
    11 L2_NORMALIZATION [FLOAT, QUANT] "T|i>T";
    12 L2_POOL_2D [FLOAT] "T iiii ii ii i|b>S" "T i ii ii i|b>S";
    13 LOCAL_RESPONSE_NORMALIZATION [FLOAT] "Tifff|i>T";
    14 LOGISTIC [FLOAT, QUANT] "T>T";
    15 LSH_PROJECTION [FLOAT] "TNTi>I";
    16 LSTM [FLOAT] "T TTTT TTTT TTT TTTT TT TT iff|TTTT>TTTT";
    17 MAX_POOL_2D [FLOAT, QUANT] "T iiii ii ii i|b>S" "T i ii ii i|b>S";
    18 MUL [FLOAT, QUANT, INT] "TTi>T";
    19 RELU [FLOAT, QUANT] "T>S";
    20 RELU1 [FLOAT, QUANT] "T>S";
    21 RELU6 [FLOAT, QUANT] "T>S";
    22 RESHAPE [FLOAT, QUANT, INT] "TI>S";
    23 RESIZE_BILINEAR [FLOAT, QUANT] "Tff|b|b|b>S" "Tii|b|b|b>S";
    24 RNN [FLOAT] "TTTTTi>TT";
    25 SOFTMAX [FLOAT, QUANT] "Tf|i>T";
    26 SPACE_TO_DEPTH [FLOAT, QUANT] "Ti|b>S";
    27 SVDF [FLOAT] "TTTTTii>TT";
    28 TANH [FLOAT, QUANT] "T>T";
    29 BATCH_TO_SPACE_ND [FLOAT, QUANT] "TI|b>S";
    30 DIV [FLOAT, INT] "TTi>T";
    31 MEAN [FLOAT, QUANT] "TIi>S";
    32 PAD [FLOAT, QUANT] "TI>S";
    33 SPACE_TO_BATCH_ND [FLOAT, QUANT] "TII|b>S";
    34 SQUEEZE [FLOAT, QUANT] "TI>S";
    35 STRIDED_SLICE [FLOAT, QUANT] "TIIIiii>S";
    36 SUB [FLOAT, QUANT, INT] "TTi>T";
    37 TRANSPOSE [FLOAT, QUANT] "TI>S";
    38 ABS [FLOAT, INT] "T>T";
    39 ARGMAX [FLOAT, QUANT, INT] "Ti>I";
    40 ARGMIN [FLOAT, QUANT, INT] "Ti>I";
    41 AXIS_ALIGNED_BBOX_TRANSFORM [FLOAT, ASYMM16] "TDIT>T";
    42 BIDIRECTIONAL_SEQUENCE_LSTM [FLOAT]
        "T TTTT TTTT TTT TTTT TT TTTT TTTT TTT TTTT TT TTTT T TTTT TTTT iff bb TTTT TTTT>T|T|TTT|T";
    43 BIDIRECTIONAL_SEQUENCE_RNN [FLOAT] "T TTTT TTTT TTT ibb>T|T|T|T";
    44 BOX_WITH_NMS_LIMIT [FLOAT, QUANT] "TRI fi ifff>TRII";
    45 CAST [FLOAT, QUANT, INT, BOOL, SYMM8, SYMM16, ASYMM16] "N>N" "T>T";
    46 CHANNEL_SHUFFLE [FLOAT, QUANT] "Tii>S";
    47 DETECTION_POSTPROCESSING [FLOAT] "TTT ffff b iii ff b>TTII";
    48 EQUAL [FLOAT, QUANT, INT, BOOL] "TT>B";
    49 EXP [FLOAT] "T>T";
    50 EXPAND_DIMS [FLOAT, QUANT, INT] "Ti>S";
    51 GATHER [FLOAT, QUANT, INT] "TiI>S";
    52 GENERATE_PROPOSALS [FLOAT, QUANT] "TTCR ff ii ff b>TRI";
    53 GREATER [FLOAT, QUANT, INT, BOOL] "TT>B";
    54 GREATER_EQUAL [FLOAT, QUANT, INT, BOOL] "TT>B";
    55 GROUPED_CONV_2D [FLOAT, QUANT] "TWA iiii ii i ib>T" "TWA i ii i ib>T";
    56 HEATMAP_MAX_KEYPOINT [FLOAT, QUANT] "TRb>TR";
    57 INSTANCE_NORMALIZATION [FLOAT] "Tfffb>T";
    58 LESS [FLOAT, QUANT, INT, BOOL] "TT>B";
    59 LESS_EQUAL [FLOAT, QUANT, INT, BOOL] "TT>B";
    60 LOG [FLOAT] "T>T";
    61 LOGICAL_AND [BOOL] "TT>T";
    62 LOGICAL_NOT [BOOL] "T>T";
    63 LOGICAL_OR [BOOL] "TT>T";
    64 LOG_SOFTMAX [FLOAT] "Tfi>T";
    65 MAXIMUM [FLOAT, QUANT, INT] "TT>T";
    66 MINIMUM [FLOAT, QUANT, INT] "TT>T";
    67 NEG [FLOAT, INT] "T>T";
    68 NOT_EQUAL [FLOAT, QUANT, INT, BOOL] "TT>B";
    69 PAD_V2 [FLOAT, QUANT] "TIv>S";
    70 POW [FLOAT] "TT>T";
    71 PRELU [FLOAT, QUANT] "TT>T";
    72 QUANTIZE [FLOAT] "T>Q";
    73 QUANTIZED_16BIT_LSTM [UNSIGNED] "T TTTT TTTT IIII ZS>ZS";
    74 RANDOM_MULTINOMIAL [FLOAT] "TiI>I";
    75 REDUCE_ALL [BOOL] "TIb>T";
    76 REDUCE_ANY [BOOL] "TIb>T";
    77 REDUCE_MAX [FLOAT, QUANT] "TIb>S";
    78 REDUCE_MIN [FLOAT, QUANT] "TIb>S";
    79 REDUCE_PROD [FLOAT] "TIb>T";
    80 REDUCE_SUM [FLOAT] "TIb>T";
    81 ROI_ALIGN [FLOAT, QUANT] "TRI ii ff ii b>T";
    82 ROI_POOLING [FLOAT, QUANT] "TRI ii ff b>S";
    83 RSQRT [FLOAT, QUANT] "T>T";
    84 SELECT [FLOAT, QUANT, INT] "BTT>T";
    85 SIN [FLOAT] "T>T";
    86 SLICE [FLOAT, QUANT, INT] "TII>S";
    87 SPLIT [FLOAT, QUANT, INT] "Tii>S*";
    88 SQRT [FLOAT] "T>T";
    89 TILE [FLOAT, QUANT, INT] "TI>S";
    90 TOPK_V2 [FLOAT, QUANT, INT] "Ti>SI";
    91 TRANSPOSE_CONV_2D [FLOAT, QUANT] "TWA iiii ii ib>T" "TWA Ii ii ib>T";
    92 UNIDIRECTIONAL_SEQUENCE_LSTM [FLOAT] "T TTTT TTTT TTT TTTT TT TT iff b TTTT>T|TT";
    93 UNIDIRECTIONAL_SEQUENCE_RNN [FLOAT] "TTTTTii>T|T";
    94 RESIZE_NEAREST_NEIGHBOR [FLOAT, QUANT] "Tffb|b|b>S" "Tiib|b|b>S";
    95 QUANTIZED_LSTM [SIGNED] "T YYYY YYYY ZZZ IIII YI TZ ZZZZ ff ffff if>TZT";
    96 IF [BOOL] "Tss|?*>?*";
    97 WHILE [SUBGRAPHS] "ss?*>?*";
    98 ELU [FLOAT] "Tf>T";
    99 HARD_SWISH [FLOAT, QUANT] "T>T";
    100 FILL [FLOAT, INT] "Iv>T";
    101 RANK [FLOAT, QUANT, INT, BOOL, SYMM8, CHANNELS, SYMM16, ASYMM16] "T>i";
    102 BATCH_MATMUL [FLOAT, INT, SIGNED] "TTbb>T";
    103 PACK [FLOAT, QUANT, INT] "iT>S" "iTS*>S";
    104 MIRROR_PAD [FLOAT, QUANT, INT] "TIi>S";
    105 REVERSE [FLOAT, QUANT, INT] "TI>S";
}
