//! Execution providers, and their options.

use std::str::FromStr;

use ort::ep::{self, ArbitrarilyConfigurableExecutionProvider, ExecutionProviderDispatch};

use crate::Failure;

/// One of ONNX Runtime's execution providers. It parses from `cuda` or `CUDAExecutionProvider`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Provider {
    Cpu,
    Cuda,
    Dnnl,
    MiGraphX,
    OpenVino,
    TensorRt,
    Xnnpack,
}

impl FromStr for Provider {
    type Err = Failure;

    fn from_str(text: &str) -> Result<Self, Failure> {
        use Provider::{Cpu, Cuda, Dnnl, MiGraphX, OpenVino, TensorRt, Xnnpack};
        let all = [Cpu, Cuda, Dnnl, MiGraphX, OpenVino, TensorRt, Xnnpack];
        let name = text.trim_end_matches("ExecutionProvider");
        let found =
            all.into_iter().find(|provider| format!("{provider:?}").eq_ignore_ascii_case(name));
        found.ok_or_else(|| {
            Failure::invalid(format!("the execution provider {text:?} is not one of {all:?}"))
        })
    }
}

/// An option as ONNX Runtime documents it for a provider. It parses from `cuda.device_id=1`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct ProviderOption {
    pub provider: Provider,
    pub key: String,
    pub value: String,
}

impl FromStr for ProviderOption {
    type Err = Failure;

    fn from_str(text: &str) -> Result<Self, Failure> {
        let malformed = || Failure::invalid(format!("{text:?} is not PROVIDER.KEY=VALUE"));
        let (name, value) = text.split_once('=').ok_or_else(malformed)?;
        let (provider, key) = name.split_once('.').ok_or_else(malformed)?;
        Ok(Self { provider: provider.parse()?, key: key.into(), value: value.into() })
    }
}

/// The providers, each with its options. Fails on an option that none would take.
pub(super) fn configure(
    providers: &[Provider],
    options: &[ProviderOption],
) -> Result<Vec<ExecutionProviderDispatch>, Failure> {
    for ProviderOption { provider, key, value } in options {
        let why = match provider {
            Provider::Cpu | Provider::MiGraphX => "it takes none here",
            _ if !providers.contains(provider) => "it is not among the providers",
            _ if key.contains('\0') || value.contains('\0') => "the option holds a null character",
            _ => continue,
        };
        return Err(Failure::invalid(format!(
            "cannot give {provider:?} the option {key:?}: {why}"
        )));
    }
    Ok(Vec::from_iter(providers.iter().map(|provider| provider.dispatch(options))))
}

impl Provider {
    fn dispatch(self, options: &[ProviderOption]) -> ExecutionProviderDispatch {
        match self {
            // As in a session that names no provider.
            Self::Cpu => ep::CPU::default().with_arena_allocator(true).build(),
            Self::Cuda => self.with::<ep::CUDA>(options).build(),
            Self::Dnnl => self.with::<ep::OneDNN>(options).build(),
            Self::MiGraphX => ep::MIGraphX::default().build(),
            Self::OpenVino => self.with::<ep::OpenVINO>(options).build(),
            Self::TensorRt => self.with::<ep::TensorRT>(options).build(),
            Self::Xnnpack => self.with::<ep::XNNPACK>(options).build(),
        }
        .error_on_failure()
    }

    fn with<P: ArbitrarilyConfigurableExecutionProvider + Default>(
        self,
        options: &[ProviderOption],
    ) -> P {
        let ours = options.iter().filter(|option| option.provider == self);
        ours.fold(P::default(), |built, it| built.with_arbitrary_config(&it.key, &it.value))
    }
}
