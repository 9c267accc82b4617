# Downloads a model into the claim `weights`. Put in your image, and `kubectl create -f` it.
apiVersion: batch/v1
kind: Job
metadata:
  generateName: fill-cache-
spec:
  template:
    spec:
      restartPolicy: OnFailure
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: download
          image: REGISTRY/lockstep:0.1.0
          command: [hf, download, meta-llama/Llama-3.3-70B-Instruct, --exclude, "original/*"]
          env:
            - {name: HF_HOME, value: /models/huggingface}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: lockstep, key: token}}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: weights, mountPath: /models}
      volumes:
        - name: weights
          persistentVolumeClaim: {claimName: weights}
