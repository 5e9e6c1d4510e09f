//! A relay on loopback that spoils the connections through it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::Port;

#[derive(Default)]
struct Orders {
    /// Connections that are older than the latest increase pass nothing more, and stay open.
    silences: AtomicU32,
    cut_next_script_reply: AtomicBool,
}

pub(crate) struct Relay {
    pub(crate) port: Port,
    orders: Arc<Orders>,
}

impl Relay {
    pub(crate) async fn start(port: Port, to: u16) -> Self {
        let listener = TcpListener::bind(("127.0.0.1", port.number)).await.unwrap();
        let orders = Arc::<Orders>::default();
        let relay = Self { port, orders: orders.clone() };
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(carry(client, to, orders.clone()));
            }
        });
        relay
    }

    pub(crate) fn silence_open_connections(&self) {
        self.orders.silences.fetch_add(1, SeqCst);
    }

    pub(crate) fn cut_next_script_reply(&self) {
        self.orders.cut_next_script_reply.store(true, SeqCst);
    }
}

async fn carry(mut client: TcpStream, to: u16, orders: Arc<Orders>) -> std::io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", to)).await?;
    let silences = orders.silences.load(SeqCst);
    let (mut asked, mut answered, mut is_doomed) = (vec![0; 1 << 16], vec![0; 1 << 16], false);
    loop {
        let (bytes, destination) = tokio::select! {
            length = client.read(&mut asked) => {
                let bytes = &asked[..length?];
                let is_script = bytes.windows(7).any(|window| window == b"EVALSHA");
                is_doomed |= is_script && orders.cut_next_script_reply.swap(false, SeqCst);
                (bytes, &mut server)
            }
            length = server.read(&mut answered) => {
                let bytes = &answered[..length?];
                if is_doomed {
                    return client.write_all(&bytes[..bytes.len() / 2]).await;
                }
                (bytes, &mut client)
            }
        };
        if bytes.is_empty() {
            return Ok(());
        }
        if orders.silences.load(SeqCst) == silences {
            destination.write_all(bytes).await?;
        }
    }
}
