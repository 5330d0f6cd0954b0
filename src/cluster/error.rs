//! Why a request to the apiserver has failed.

use http::StatusCode;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ApiError {
    #[error("{message}")]
    Refused { status: StatusCode, message: String },
    #[error("{0}")]
    Unanswered(String),
}

impl ApiError {
    /// The object has changed since it was read.
    pub(crate) fn is_conflict(&self) -> bool {
        matches!(self, Self::Refused { status: StatusCode::CONFLICT, .. })
    }

    /// Whether the authorizer has refused this verb. A webhook's denial can have the same status, and
    /// only the words of `forbiddenMessage`, in k8s.io/apiserver, tell them apart.
    pub(crate) fn lacks_right_to(&self, verb: &str) -> bool {
        matches!(self, Self::Refused { status: StatusCode::FORBIDDEN, message }
            if message.contains(&format!("cannot {verb} resource")))
    }
}

/// For the many callers that only show it.
impl From<ApiError> for String {
    fn from(error: ApiError) -> Self {
        error.to_string()
    }
}
