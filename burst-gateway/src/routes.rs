//! The paths, and the answers that need no call.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Router;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::body::Meter;
use crate::catalog::Catalog;
use crate::error::{Error, Result, json_response};
use crate::sequence::Sequences;
use crate::{Config, infer, metrics};

/// What all requests share.
pub struct Shared {
    pub config: Config,
    pub catalog: Catalog,
    pub sequences: Sequences,
    pub connections: Meter,
    /// Bytes of bodies.
    pub buffered: Meter,
    /// How many inference requests got each status.
    pub inferences: Mutex<BTreeMap<u16, u64>>,
}

type Name = Result<Path<String>, PathRejection>;

pub fn router(shared: Arc<Shared>) -> Router {
    Router::new()
        .route("/v2", get(server_metadata))
        .route("/v2/health/live", get(async || ok(json!({ "live": true }))))
        .route("/v2/health/ready", get(server_ready))
        .route("/v2/models/{name}", get(model_metadata))
        .route("/v2/models/{name}/ready", get(model_ready))
        .route("/v2/models/{name}/infer", post(inference))
        .route(
            "/v2/models/{name}/versions/{*rest}",
            any(async || Error::not_found("models here have no versions")),
        )
        .route("/metrics", get(metrics))
        .fallback(async |uri: Uri| Error::not_found(format!("there is no path {:?}", uri.path())))
        .method_not_allowed_fallback(async |method: Method| {
            Error::new(StatusCode::METHOD_NOT_ALLOWED, format!("this path does not take {method}"))
        })
        .with_state(shared)
}

fn ok(body: Value) -> Response {
    json_response(StatusCode::OK, &body)
}

async fn server_metadata() -> Response {
    let (version, extensions) = (env!("CARGO_PKG_VERSION"), ["binary_tensor_data", "sequence"]);
    ok(json!({ "name": "burst", "version": version, "extensions": extensions }))
}

async fn server_ready(State(shared): State<Arc<Shared>>) -> Result<Response> {
    shared.catalog.snapshot()?.check_ready()?;
    Ok(ok(json!({ "live": true, "ready": true })))
}

async fn model_metadata(State(shared): State<Arc<Shared>>, name: Name) -> Result<Response> {
    let model = shared.catalog.snapshot()?.model(&name.map_err(Error::invalid)?)?;
    Ok(ok(model.interface.metadata()))
}

async fn model_ready(State(shared): State<Arc<Shared>>, name: Name) -> Result<Response> {
    let model = shared.catalog.snapshot()?.model(&name.map_err(Error::invalid)?)?;
    Ok(ok(json!({ "name": model.interface.name, "ready": true })))
}

async fn inference(State(shared): State<Arc<Shared>>, name: Name, request: Request) -> Response {
    let response = match name {
        Ok(name) => infer::infer(Arc::clone(&shared), &name, request).await.into_response(),
        Err(rejection) => Error::invalid(rejection).into_response(),
    };
    *shared.inferences.lock().entry(response.status().as_u16()).or_default() += 1;
    response
}

async fn metrics(State(shared): State<Arc<Shared>>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], metrics::page(&shared))
}
