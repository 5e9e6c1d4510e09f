//! A relay on loopback that delays, slows or spoils the connections through it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};

use super::Port;

#[derive(Default)]
struct Orders {
    /// Connections that are older than the latest increase pass nothing more, and stay open.
    silences: AtomicU32,
    cut_next_script_reply: AtomicBool,
    round_trip_micros: AtomicU64,
    /// The time that each byte of a command takes, so that the server seems to have a fixed capacity.
    nanos_per_byte: AtomicU64,
}

/// It runs on a thread of its own, so that a test may block its runtime or have none.
pub(crate) struct Relay {
    pub(crate) port: Port,
    orders: Arc<Orders>,
    _stop_when_dropped: oneshot::Sender<()>,
}

impl Relay {
    pub(crate) fn start(port: Port, to: u16) -> Self {
        let listener = std::net::TcpListener::bind(("127.0.0.1", port.number)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let (orders, (stop, stopped)) = (Arc::<Orders>::default(), oneshot::channel());
        let relay = Self { port, orders: orders.clone(), _stop_when_dropped: stop };
        std::thread::spawn(move || {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.spawn(async move {
                let listener = TcpListener::from_std(listener).unwrap();
                while let Ok((client, _)) = listener.accept().await {
                    tokio::spawn(carry(client, to, orders.clone()));
                }
            });
            runtime.block_on(stopped)
        });
        relay
    }

    pub(crate) fn set_round_trip(&self, time: Duration) {
        self.orders.round_trip_micros.store(time.as_micros() as u64, SeqCst);
    }

    pub(crate) fn set_bytes_per_second(&self, rate: u64) {
        self.orders.nanos_per_byte.store(1_000_000_000 / rate, SeqCst);
    }

    pub(crate) fn silence_open_connections(&self) {
        self.orders.silences.fetch_add(1, SeqCst);
    }

    pub(crate) fn cut_next_script_reply(&self) {
        self.orders.cut_next_script_reply.store(true, SeqCst);
    }
}

async fn carry(client: TcpStream, to: u16, orders: Arc<Orders>) -> std::io::Result<()> {
    let server = TcpStream::connect(("127.0.0.1", to)).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((from_client, to_client), (from_server, to_server)) =
        (client.into_split(), server.into_split());
    let silences = orders.silences.load(SeqCst);
    let (is_doomed, mut busy_until) = (AtomicBool::new(false), Instant::now());
    let is_silenced = || orders.silences.load(SeqCst) != silences;

    let commands = pass(from_client, to_server, |bytes| {
        if orders.cut_next_script_reply.load(SeqCst) && bytes.windows(7).any(|it| it == b"EVALSHA")
        {
            is_doomed.store(orders.cut_next_script_reply.swap(false, SeqCst), SeqCst);
        }
        let work = Duration::from_nanos(bytes.len() as u64 * orders.nanos_per_byte.load(SeqCst));
        let delay = Duration::from_micros(orders.round_trip_micros.load(SeqCst));
        busy_until = busy_until.max(Instant::now()) + work;
        if is_silenced() { Fate::Lost } else { Fate::Arrives(busy_until + delay) }
    });
    let replies = pass(from_server, to_client, |_| match is_doomed.load(SeqCst) {
        true => Fate::Cut,
        false if is_silenced() => Fate::Lost,
        false => Fate::Arrives(Instant::now()),
    });
    tokio::try_join!(commands, replies).map(drop)
}

enum Fate {
    Arrives(Instant),
    Lost,
    /// Half arrives, and the connection closes.
    Cut,
}

async fn pass(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    mut fate: impl FnMut(&[u8]) -> Fate,
) -> std::io::Result<()> {
    let (sender, mut on_the_way) = mpsc::channel(1 << 16);
    let read = async move {
        let mut buffer = [0; 4_096];
        while let length @ 1.. = from.read(&mut buffer).await? {
            let bytes = buffer[..length].to_vec();
            sender.send((fate(&bytes), bytes)).await.map_err(std::io::Error::other)?;
        }
        Ok(())
    };
    let write = async move {
        while let Some((fate, bytes)) = on_the_way.recv().await {
            match fate {
                Fate::Arrives(at) if at > Instant::now() => sleep_until(at).await,
                Fate::Arrives(_) => {}
                Fate::Lost => continue,
                Fate::Cut => {
                    to.write_all(&bytes[..bytes.len() / 2]).await?;
                    return Err(std::io::ErrorKind::ConnectionAborted.into());
                }
            }
            to.write_all(&bytes).await?;
        }
        to.shutdown().await
    };
    tokio::try_join!(read, write).map(drop)
}
