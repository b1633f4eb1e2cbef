// The device's camera. Browsers allow a live picture only on localhost or over HTTPS.
import { html, useEffect, useRef, useState } from "./ui.js";

export const hasLiveCamera = Boolean(navigator.mediaDevices?.getUserMedia);

export function Camera({ onPhoto, onClose }) {
  const video = useRef();
  const [failure, setFailure] = useState();
  const [isLive, setLive] = useState(false);
  useEffect(() => {
    const wanted = { video: { facingMode: "environment", width: { ideal: 1280 } } };
    const opening = navigator.mediaDevices.getUserMedia(wanted).catch(setFailure);
    opening.then((stream) => stream && video.current && (video.current.srcObject = stream));
    return () => opening.then((stream) => stream?.getTracks().forEach((track) => track.stop()));
  }, []);

  function take() {
    const { videoWidth: width, videoHeight: height } = video.current;
    const canvas = Object.assign(document.createElement("canvas"), { width, height });
    canvas.getContext("2d").drawImage(video.current, 0, 0);
    const name = `camera-${new Date().toISOString().replaceAll(":", "")}.jpg`;
    canvas.toBlob(
      (blob) => onPhoto(new File([blob], name, { type: blob.type })),
      "image/jpeg",
      0.9,
    );
  }

  return html`<div class="camera">
    <video
      ref=${video}
      hidden=${Boolean(failure)}
      autoplay
      muted
      playsinline
      onPlaying=${() => setLive(true)}
    />
    ${!isLive && !failure && html`<p class="waiting">Allow the camera when the browser asks.</p>`}
    ${
      failure &&
      html`<p role="alert">
        The camera did not open (${failure.message}). Allow it in the browser's settings for this
        site, or choose photos instead.
      </p>`
    }
    <div class="row">
      <button class="primary" disabled=${!isLive} onClick=${take}>Take a photo</button>
      <button onClick=${onClose}>Close the camera</button>
    </div>
  </div>`;
}
