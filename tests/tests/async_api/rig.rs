//! Runs a test in every setting, under a time limit.

use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::task::Poll;
use std::time::{Duration, Instant};
use std::{future, panic, thread};

use futures::channel::oneshot;
use futures::executor::block_on;
use futures::future::join;
use tokio::runtime::{Builder, Handle};
use uct_ib_ud::asynchronous::{AsyncEp, AsyncIface, Options};
use uct_ib_ud::progress::{ThreadProgress, TokioProgress};
use uct_ib_ud::{AmId, Iface, LinkChoice, Listen, ServiceId, Settings};
use ud_tests::softverbs::{DeviceSpec, Fabric};

pub const ID: AmId = AmId::new(3);
pub const SERVICE: ServiceId = ServiceId(7);
/// Only ever waited out by a test that is failing.
pub const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Runtime {
    /// A thread for each task, and the thread driver.
    Plain,
    TokioWithThreadDriver,
    Tokio,
    TokioOnOneThread,
}

#[derive(Clone, Copy, Debug)]
struct Setting {
    verbs: bool,
    runtime: Runtime,
    spins: bool,
    lossy: bool,
}

#[derive(Clone)]
pub struct Rig {
    setting: Setting,
    pub fabric: Option<Arc<Fabric>>,
    opened: Arc<AtomicUsize>,
}

pub fn udp_settings() -> Settings {
    let mut settings = Settings::default();
    (settings.link, settings.net_devices) = (LinkChoice::Udp, vec!["lo".into()]);
    settings
}

impl Rig {
    pub fn open(&self) -> AsyncIface {
        self.open_with(|_, _| ())
    }

    /// On verbs, the n-th iface has the device `dn`.
    pub fn open_with(&self, adjust: impl FnOnce(&mut Settings, &mut Options)) -> AsyncIface {
        let (mut settings, mut options) = (udp_settings(), Options::default());
        let number = self.opened.fetch_add(1, Ordering::Relaxed);
        if let Some(fabric) = &self.fabric {
            let name = format!("d{number}");
            fabric.add(DeviceSpec::infiniband(&name, number as u16 + 1));
            (settings.link, settings.net_devices) = (LinkChoice::Verbs, vec![format!("{name}:1")]);
            settings.verbs_library = Some(fabric.library().to_owned());
        }
        if self.setting.lossy {
            (settings.fault_loss, settings.fault_duplicate, settings.fault_reorder) =
                (0.05, 0.05, 0.05);
            settings.fault_seed = number as u64 + 1;
        }
        if !self.setting.spins {
            options.spin = Duration::ZERO;
        }
        options.close_deadline = PATIENCE / 2;
        adjust(&mut settings, &mut options);
        let iface = match self.setting.runtime {
            Runtime::Plain | Runtime::TokioWithThreadDriver => {
                Iface::open_with(&settings, &ThreadProgress::default())
            }
            _ => Iface::open_with(&settings, &TokioProgress::default()),
        };
        iface.unwrap().into_async_with(options).unwrap()
    }

    /// The client's and the server's end of a connection between new ifaces.
    pub async fn pair(&self) -> (AsyncEp, AsyncEp) {
        connect(&self.open(), &self.open()).await
    }

    pub fn spawn<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        task: F,
    ) -> impl Future<Output = T> + use<T, F> {
        let (done, result) = oneshot::channel();
        let task = async move { drop(done.send(task.await)) };
        match self.setting.runtime {
            Runtime::Plain => drop(thread::spawn(|| block_on(task))),
            _ => drop(Handle::current().spawn(task)),
        }
        async { result.await.expect("the task does not panic") }
    }
}

pub async fn connect(client: &AsyncIface, server: &AsyncIface) -> (AsyncEp, AsyncEp) {
    let listener = server.listen(SERVICE, Listen::default()).unwrap();
    let accept = async { listener.request().await.unwrap().accept(&[]).unwrap() };
    let connect = client.connect_service(server.address(), SERVICE, &[]);
    let (near, far) = join(connect, accept).await;
    (near.unwrap().0, far)
}

pub async fn sleep(time: Duration) {
    let (ring, alarm) = oneshot::channel();
    thread::spawn(move || {
        thread::sleep(time);
        ring.send(())
    });
    alarm.await.unwrap();
}

pub async fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let give_up = Instant::now() + PATIENCE / 2;
    while !condition() {
        assert!(Instant::now() < give_up, "gave up waiting until {what}");
        sleep(Duration::from_millis(1)).await;
    }
}

/// Drops `task` once it has been pending for `polls` polls.
pub async fn cancel_after<T>(mut polls: usize, task: impl Future<Output = T>) -> Option<T> {
    let mut task = pin!(task);
    future::poll_fn(|cx| match task.as_mut().poll(cx) {
        Poll::Ready(value) => Poll::Ready(Some(value)),
        Poll::Pending if polls == 0 => Poll::Ready(None),
        Poll::Pending => {
            polls -= 1;
            Poll::Pending
        }
    })
    .await
}

pub async fn poll_once<F: Future>(task: Pin<&mut F>) -> Option<F::Output> {
    cancel_after(0, task).await
}

/// A message that says which it is, and how long.
pub fn numbered(number: u64, len: usize) -> Vec<u8> {
    number.to_le_bytes().into_iter().cycle().take(len).collect()
}

pub fn number_of(message: &[u8]) -> u64 {
    u64::from_le_bytes(*message.first_chunk().unwrap())
}

fn settings() -> impl Iterator<Item = Setting> {
    use Runtime::*;
    [
        (false, Plain, true, false),
        (false, Plain, false, true),
        (false, TokioWithThreadDriver, true, true),
        (false, Tokio, false, false),
        (false, TokioOnOneThread, true, false),
        (true, Plain, false, false),
        (true, TokioWithThreadDriver, false, false),
        (true, Tokio, true, true),
        (true, TokioOnOneThread, false, true),
    ]
    .into_iter()
    .map(|(verbs, runtime, spins, lossy)| Setting { verbs, runtime, spins, lossy })
}

pub fn everywhere(test: impl AsyncFn(Rig) + Copy + Send + 'static) {
    settings().for_each(|setting| run(setting, test));
}

pub fn without_loss(test: impl AsyncFn(Rig) + Copy + Send + 'static) {
    settings().for_each(|setting| run(Setting { lossy: false, ..setting }, test));
}

pub fn on_verbs(test: impl AsyncFn(Rig) + Copy + Send + 'static) {
    settings().filter(|setting| setting.verbs).for_each(|setting| run(setting, test));
}

fn run(setting: Setting, test: impl AsyncFn(Rig) + Send + 'static) {
    println!("{setting:?}");
    let (alive, ended) = mpsc::channel::<()>();
    let runner = thread::spawn(move || {
        let _alive = alive;
        let fabric = setting.verbs.then(|| Arc::new(Fabric::new([])));
        let test = test(Rig { setting, fabric, opened: Arc::default() });
        let mut builder = match setting.runtime {
            Runtime::Plain => return block_on(test),
            Runtime::TokioOnOneThread => Builder::new_current_thread(),
            _ => Builder::new_multi_thread(),
        };
        builder.worker_threads(3).enable_all().build().unwrap().block_on(test);
    });
    let end = ended.recv_timeout(PATIENCE);
    assert_eq!(end, Err(mpsc::RecvTimeoutError::Disconnected), "stuck with {setting:?}");
    runner.join().unwrap_or_else(|cause| panic::resume_unwind(cause));
}
